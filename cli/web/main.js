// Shows the page that the address names.

import { action } from "./dom.js";
import { reviewPage } from "./review.js";
import { dropImage, searchPage } from "./search.js";

let latest = 0;

const show = action(async () => {
  const [name, query] = location.hash.slice(1).split("?");
  const [page, turn] = [name === "review" ? "review" : "search", ++latest];
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${page}` ? "page" : null;
  const content = await { search: searchPage, review: reviewPage }[page](Object.fromEntries(new URLSearchParams(query)));
  if (turn === latest) document.querySelector("main").replaceChildren(...content.filter(Boolean));
});

addEventListener("hashchange", show);
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.toggle("dropping", event.dataTransfer.types.includes("Files"));
});
for (const end of ["dragleave", "drop"]) addEventListener(end, () => document.body.classList.remove("dropping"));
addEventListener("drop", action((event) => dropImage(event.dataTransfer.files[0])));
show();
