// A run's clusters, and the jobs that make runs.

import { download, json, picture, runPath } from "./api.js";
import { clusterPage } from "./cluster.js";
import { action, button, choice, colour, count, el, go, link, pages } from "./dom.js";
import { mapOf } from "./map.js";

const CARDS = 48;
const POLL_MS = 500;

export async function reviewPage({ run: wanted, cluster, first, job, start }) {
  if (job) return jobPage(job);
  const runs = await json("/v1/runs");
  if (start || !runs.length) return startPage();
  const run = await json(runPath(runs.includes(wanted) ? wanted : runs[0]));
  const opened = run.clusters.find(({ name }) => name === cluster);
  const again = () => go("review", { run: run.name, cluster, first });
  const tools = el(
    "div",
    { className: "row" },
    choice("Run", runs, run.name, (name) => go("review", { run: name })),
    el("span", { className: "quiet wide" }, `${count(run.images, "image")} of ${run.dataset} in ${count(run.clusters.length, "cluster")}`),
    button("Undo", () => json(runPath(run.name, "/undo"), {}).then(again), { disabled: !run.can_undo }),
    button("New run…", () => go("review", { start: 1 })),
    button("Download labels", () => download(runPath(run.name, "/labels"), "labels.csv")),
    button("Refit", async () => go("review", { job: (await json(runPath(run.name, "/refit"), {})).id }), {
      className: "main",
      title: "Find the clusters again, with your corrections as known labels",
    }),
  );
  const notes = [...run.notes, ...(run.is_outdated ? ["The dataset has changed since this run. Refit to take that in."] : [])];
  return [tools, ...notes.map((note) => el("p", { className: "note" }, note)), ...(await (opened ? clusterPage(run, opened, first) : overview(run)))];
}

async function overview(run) {
  const card = ({ cluster, name, name_source, size, samples }) => {
    const dot = el("span", { className: "dot" });
    dot.style.background = colour(cluster);
    const title = el("p", {}, dot, el("b", { title: name }, name, name_source === "suggested" && "?"), el("small", {}, size.toLocaleString("en")));
    const pictures = el("div", {}, samples.map((key) => picture(run, key, 160)));
    return el("a", { className: "panel card", href: link("review", { run: run.name, cluster: name }) }, title, pictures);
  };
  const load = (offset, size) => run.clusters.slice(offset, offset + size).map(card);
  return [el("div", { className: "overview" }, mapOf(run), await pages(el("div", { className: "cards" }), CARDS, run.clusters.length, load))];
}

async function startPage() {
  const [datasets, jobs] = await Promise.all([json("/v1/datasets"), json("/v1/jobs")]);
  if (!datasets.length) return [el("p", { className: "note" }, "The store is empty. Fill it with: embedstore embed photos/")];
  const dataset = choice("Dataset", datasets.map(({ name }) => name));
  const clusters = el("input", { type: "number", min: 2, ariaLabel: "Clusters", placeholder: "How many (optional)" });
  const onsubmit = action(async () => {
    const job = await json("/v1/jobs", { dataset: dataset.value, n_clusters: clusters.value ? Number(clusters.value) : null });
    go("review", { job: job.id });
  });
  const unfinished = jobs.filter(({ state }) => ["queued", "running", "failed"].includes(state)).slice(0, 20);
  return [
    el("h1", {}, "Find categories"),
    el("p", { className: "quiet" }, "No labels are needed. Leave the number out to have it estimated."),
    el("form", { className: "row", onsubmit }, dataset, clusters, el("button", { className: "main" }, "Discover")),
    ...unfinished.map(({ id, state }) => el("p", {}, el("a", { href: link("review", { job: id }) }, id), `: ${state}`)),
  ];
}

function jobPage(id) {
  const [path, here] = [`/v1/jobs/${encodeURIComponent(id)}`, location.hash];
  const [status, bar] = [el("p", { className: "quiet" }, "Starting"), el("progress")];
  const cancel = button("Cancel", () => json(`${path}/cancel`, {}));
  async function poll() {
    const { state, progress, error } = await json(path).catch(({ message, status }) => ({ error: message, state: status === 404 && "failed" }));
    if (location.hash !== here) return;
    if (state === "done") return location.replace(link("review", { run: id }));
    status.textContent = error ?? progress?.stage ?? { queued: "Waiting for its turn", running: "Starting", cancelled: "Cancelled" }[state];
    if (progress) Object.assign(bar, { max: progress.total, value: progress.done });
    bar.hidden = cancel.hidden = ["failed", "cancelled"].includes(state);
    if (!bar.hidden) setTimeout(poll, POLL_MS);
  }
  poll();
  return [el("h1", {}, id), status, el("div", { className: "row" }, bar, cancel)];
}
