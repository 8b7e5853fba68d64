// One cluster's images, and the corrections that can be made to it.

import { json, picture, runPath } from "./api.js";
import { ask, button, choice, count, el, go, link, pages } from "./dom.js";

const TILES = 60;
const ORDERS = { certain: "Most certain first", uncertain: "Least certain first" };

export async function clusterPage(run, { name, name_source, size }, order) {
  const first = order in ORDERS ? order : "certain";
  const suggestions = run.clusters.map((cluster) => cluster.name).filter((other) => other !== name);
  const correct = async (how, body, cluster) => {
    await json(runPath(run.name, `/${how}`), body);
    go("review", { run: run.name, cluster, first });
  };
  const asked = (question, options, then) => () => ask(question, options).then((answer) => answer && then(answer));

  const selected = new Set();
  const tally = el("b");
  const move = asked("Move them to this cluster, or to a new one:", { suggestions }, (into) => correct("move", { keys: [...selected], into }, name));
  const selection = el("div", { className: "row selection", hidden: true }, tally, button("Move to…", move, { className: "main" }));

  const tile = ({ key, moved }) => {
    const node = el("button", { className: "tile", ariaPressed: "false" }, picture(run, key), el("small", {}, moved && "moved · ", key));
    node.onclick = () => {
      if (!selected.delete(key)) selected.add(key);
      node.ariaPressed = selected.has(key);
      tally.textContent = count(selected.size, "image");
      selection.hidden = !selected.size;
    };
    return node;
  };
  const load = async (offset, limit) => {
    const members = await json(runPath(run.name, `/images?${new URLSearchParams({ cluster: name, first, offset, limit })}`));
    return members.map(tile);
  };
  const reorder = (text) => go("review", { run: run.name, cluster: name, first: text === ORDERS.certain ? "certain" : "uncertain" });
  const hint = `${count(size, "image")}${name_source === "suggested" ? ", under a name that CLIP suggested" : ""}. Click those that belong elsewhere.`;

  return [
    el("p", { className: "quiet" }, el("a", { href: link("review", { run: run.name }) }, "← All clusters")),
    el(
      "div",
      { className: "row" },
      el("h1", {}, name),
      button("Rename…", asked("Call this cluster:", { value: name }, (to) => correct("rename", { cluster: name, name: to }, to))),
      button("Merge…", asked("Merge it into:", { suggestions }, (into) => correct("merge", { cluster: name, into }, into))),
      button("Split", () => correct("split", { cluster: name })),
      choice("Order", Object.values(ORDERS), ORDERS[first], reorder),
    ),
    el("p", { className: "quiet" }, hint),
    await pages(el("div", { className: "tiles" }), TILES, size, load),
    selection,
  ];
}
