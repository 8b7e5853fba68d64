// Building the page. Strings only ever become text nodes or properties, never markup.

export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// The colours of the reports.
export const colour = (cluster) => `hsl(${(215 + cluster * 137.508) % 360}, 64%, ${[52, 42, 62][Math.floor(cluster / 5) % 3]}%)`;

export function link(page, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value);
  return `#${page}?${new URLSearchParams(given)}`;
}

export function go(page, parameters) {
  const target = link(page, parameters);
  if (location.hash === target) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = target;
}

// Runs what the user asked for, and shows its error if it has one.
export const action = (work) => async (event) => {
  event?.preventDefault();
  const note = document.querySelector("#error");
  note.hidden = true;
  document.body.classList.add("busy");
  try {
    await work(event);
  } catch (error) {
    Object.assign(note, { textContent: error.message, hidden: false, onclick: () => (note.hidden = true) });
  } finally {
    document.body.classList.remove("busy");
  }
};

// It ignores presses until its work is done.
export function button(text, work, properties = {}) {
  let isBusy = false;
  const onclick = action(async () => {
    if (isBusy) return;
    isBusy = true;
    try {
      await work();
    } finally {
      isBusy = false;
    }
  });
  return el("button", { type: "button", onclick, ...properties }, text);
}

export function choice(label, options, chosen, onchange) {
  const entries = options.map((option) => new Option(option, option, false, option === chosen));
  return el("select", { ariaLabel: label, onchange: (event) => onchange?.(event.target.value) }, entries);
}

// Resolves to what was typed, or to null.
export function ask(question, { value = "", suggestions = [], type = "text" } = {}) {
  const input = el("input", { type, value, required: true, ariaLabel: question, autocomplete: "off" });
  input.setAttribute("list", "suggestions");
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const buttons = el("div", { className: "row" }, cancel, el("button", { className: "main", value: "ok" }, "OK"));
  const list = el("datalist", { id: "suggestions" }, suggestions.map((text) => new Option(text)));
  const dialog = el("dialog", {}, el("form", { method: "dialog" }, el("h2", {}, question), input, list, buttons));
  document.body.append(dialog);
  dialog.showModal();
  input.select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "ok" ? input.value.trim() : null);
    };
  });
}

// A grid that gets `size` more children from `load(offset)` at each press of its button.
export async function pages(grid, size, total, load) {
  const more = button("Show more", async () => add());
  async function add() {
    grid.append(...(await load(grid.children.length, size)));
    more.hidden = grid.children.length >= total;
  }
  await add();
  return el("div", {}, grid, more);
}
