// The map of a run. The first look at one takes the server a few seconds, so nothing waits for it.

import { json, picture, runPath } from "./api.js";
import { colour, el, go } from "./dom.js";

const SIDE = 400;
const MARGIN = 8;

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export function mapOf(run) {
  const chart = shape("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, role: "img", "aria-label": "Map of the images, coloured by cluster" });
  const [caption, glimpse] = [el("p", { className: "quiet" }, "Drawing the map…"), el("div", { className: "glimpse" })];
  const names = new Map(run.clusters.map(({ cluster, name }) => [cluster, name]));
  const place = (share) => MARGIN + share * (SIDE - 2 * MARGIN);

  function draw(points) {
    const hint = (caption.textContent = "Similar images lie close together. Click one to open its cluster.");
    for (const { key, cluster, x, y } of points) {
      const dot = shape("circle", { cx: place(x), cy: place(y), r: points.length < 400 ? 4.5 : 3, fill: colour(cluster) });
      dot.onclick = () => go("review", { run: run.name, cluster: names.get(cluster) });
      dot.onmouseenter = () => {
        caption.textContent = names.get(cluster);
        glimpse.replaceChildren(picture(run, key, 160));
      };
      chart.append(dot);
    }
    chart.onmouseleave = () => {
      caption.textContent = hint;
      glimpse.replaceChildren();
    };
  }
  json(runPath(run.name, "/map")).then(draw, (error) => (caption.textContent = error.message));
  return el("div", { className: "panel map" }, chart, caption, glimpse);
}
