// Search by text, by a dropped image, or by a click on a hit.

import { json, picture } from "./api.js";
import { action, button, choice, count, el, go } from "./dom.js";

const HITS = 60;
let dropped = null; // an address cannot hold an image
let shown = {};

export async function dropImage(file) {
  if (!file) return;
  const reader = new FileReader();
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
  dropped = { name: file.name, data: reader.result };
  go("search", { dataset: shown.dataset, where: shown.where, image: file.name });
}

export async function searchPage({ dataset: wanted, text, key, image, where }) {
  const datasets = await json("/v1/datasets");
  const dataset = datasets.find(({ name }) => name === wanted) ?? datasets[0];
  if (!dataset) return [el("p", { className: "note" }, "The store is empty. Fill it with: embedstore embed photos/")];
  shown = { dataset: dataset.name, version: dataset.version, where };
  const parts = [form(datasets, dataset, text, where)];

  const query = text ? { text } : key ? { key } : image && dropped?.name === image ? { image: dropped.data } : null;
  if (!query) {
    const keys = await json(`/v1/datasets/${encodeURIComponent(dataset.name)}/keys?count=${HITS}`);
    const hint = `Some of ${count(dataset.images, "image")}. Click one, or drop your own, to find those like it.`;
    return [...parts, el("p", { className: "quiet" }, hint), tiles(keys.map((key) => ({ key })))];
  }
  try {
    const { hits, model } = await json("/v1/search", { dataset: dataset.name, k: HITS, where: where ? [where] : [], ...query });
    const example = key ? picture(shown, key) : query.image && el("img", { src: query.image, alt: "" });
    example?.classList.add("query");
    const summary = hits.length ? `Nearest to ${text ? `“${text}”` : (key ?? image)}, by ${model}` : "No image passes the filter.";
    return [...parts, el("div", { className: "row" }, example, el("span", { className: "quiet wide" }, summary)), tiles(hits)];
  } catch (error) {
    return [...parts, el("p", { className: "note" }, error.message)];
  }
}

function form(datasets, dataset, text = "", where = "") {
  const placeholder = dataset.takes_text ? "Describe an image" : "These models cannot read text";
  const words = el("input", { type: "search", className: "wide", ariaLabel: "Text", value: text, placeholder, disabled: !dataset.takes_text });
  const filter = el("input", { ariaLabel: "Filter", value: where, placeholder: "Filter, such as label=cat" });
  const file = el("input", { type: "file", accept: "image/*", hidden: true, onchange: action(() => dropImage(file.files[0])) });
  const onsubmit = action(() => {
    const { key, image } = words.value.trim() ? {} : Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
    go("search", { dataset: dataset.name, text: words.value.trim(), key, image, where: filter.value.trim() });
  });
  return el(
    "form",
    { className: "row", onsubmit },
    choice("Dataset", datasets.map(({ name }) => name), dataset.name, (name) => go("search", { dataset: name })),
    words,
    filter,
    el("button", { className: "main" }, "Search"),
    button("By image…", () => file.click()),
    file,
  );
}

function tiles(hits) {
  const tile = ({ key, score, caption }) => {
    const about = [score?.toFixed(2), caption ?? key].filter(Boolean).join(" · ");
    const node = button(picture(shown, key), () => go("search", { dataset: shown.dataset, where: shown.where, key }), { className: "tile" });
    node.append(el("small", {}, about));
    return node;
  };
  return el("div", { className: "tiles" }, hits.map(tile));
}
