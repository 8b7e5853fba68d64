// Talking to the server. The token goes in a header, images included, so no cookie ever holds it.

import { ask, el } from "./dom.js";

let asking = null;

export async function request(path, body) {
  const token = sessionStorage.getItem("token");
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer; is it still running?");
  });
  if (response.status === 401 && token !== sessionStorage.getItem("token")) return request(path, body);
  if (response.status === 401) {
    asking ??= ask(token ? "That token is wrong. Try again:" : "This server needs its token:", { type: "password" }).finally(() => (asking = null));
    const given = await asking;
    if (given) {
      sessionStorage.setItem("token", given.replace(/[^!-~]/g, "?"));
      return request(path, body);
    }
  }
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

export const json = async (path, body) => (await request(path, body)).json();

export const runPath = (run, rest = "") => `/v1/runs/${encodeURIComponent(run)}${rest}`;

export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const inView = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      inView.unobserve(target);
      request(target.dataset.path)
        .then(async (response) => (target.src = URL.createObjectURL(await response.blob())))
        .catch(() => (target.alt = target.title)); // its file has gone, or it never had one
    }
  },
  { rootMargin: "400px" },
);

// Fetched only when it is about to be seen.
export function picture({ dataset, version }, key, size = 320) {
  const image = el("img", { title: key, alt: "", onload: () => URL.revokeObjectURL(image.src) });
  image.dataset.path = `/v1/datasets/${encodeURIComponent(dataset)}/image?${new URLSearchParams({ key, size, version })}`;
  inView.observe(image);
  return image;
}
