// A request is put together only when it is opened: all of them at once would be quadratic.
const { pool, bodies } = JSON.parse(document.getElementById("requests").textContent);

const block = (open, parts, close) =>
  parts.length ? `${open}\n  ${parts.join(",\n").replaceAll("\n", "\n  ")}\n${close}` : open + close;

const value = (held) =>
  Array.isArray(held)
    ? block("[", held.flatMap(([start, end]) => pool.slice(start, end)), "]")
    : pool[held];

for (const details of document.querySelectorAll("[data-request]")) {
  details.addEventListener("toggle", () => {
    const fields = details.open ? bodies[details.dataset.request] : [];
    const parts = fields.map(([key, held]) => `${JSON.stringify(key)}: ${value(held)}`);
    details.querySelector("pre").textContent = block("{", parts, "}");
  });
}
