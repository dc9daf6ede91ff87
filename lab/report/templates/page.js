// A request is put together only when it is opened: all of them at once would be quadratic.
const requests = JSON.parse(document.getElementById("requests")?.textContent ?? "{}");

// As `delta.expand` does. A value is JSON text, or a list of such texts.
function bodyOf(seq) {
  const chain = [];
  for (; seq !== null; seq = requests[seq][0]) chain.push(requests[seq]);
  let body = new Map();
  for (const [, keys, fields, lists] of chain.reverse()) {
    const before = body;
    body = new Map([...before, ...fields]);
    for (const [key, pieces] of lists) {
      const parts = pieces.map((piece) => (Array.isArray(piece) ? itemsOf(before.get(key)).slice(...piece) : [piece]));
      body.set(key, parts.length < 1000 ? [].concat(...parts) : parts.flat());
    }
    if (keys) body = new Map(keys.map((key) => [key, body.get(key)]));
  }
  return body;
}

const itemsOf = (value) => (Array.isArray(value) ? value : JSON.parse(value).map((item) => JSON.stringify(item, null, 2)));

const block = (open, parts, close) =>
  parts.length ? `${open}\n  ${parts.join(",\n").replaceAll("\n", "\n  ")}\n${close}` : open + close;

// JSON text never holds this character, so it can stand on both sides of the newest message.
const EDGE = "\0";

function show(pre, seq) {
  const body = bodyOf(seq);
  const history = [...body.values()].findLast((value) => Array.isArray(value) && value.length);
  const marked = (items) => (items === history ? items.with(-1, EDGE + items.at(-1) + EDGE) : items);
  const fields = [...body].map(
    ([key, value]) => `${JSON.stringify(key)}: ${Array.isArray(value) ? block("[", marked(value), "]") : value}`,
  );
  const [before, newest = "", after = ""] = block("{", fields, "}").split(EDGE);
  const mark = Object.assign(document.createElement("mark"), { textContent: newest });
  pre.replaceChildren(before, mark, after);
  if (newest) pre.scrollTop = mark.offsetTop - Math.max(pre.clientHeight - mark.offsetHeight - 40, 40);
}

// `toggle` does not bubble, so it is caught on its way down.
document.addEventListener(
  "toggle",
  ({ target }) => {
    if (target.open && target.dataset.request) show(target.querySelector("pre"), target.dataset.request);
  },
  true,
);

for (const button of document.querySelectorAll("section button")) {
  const rows = [...button.closest("section").querySelectorAll(".row")];
  let areOpen = rows.every((row) => row.open);
  const name = () => (button.textContent = areOpen ? "Close all" : "Open all");
  button.addEventListener("click", () => {
    areOpen = !areOpen;
    for (const row of rows) row.open = areOpen;
    name();
  });
  button.hidden = false;
  name();
}

function openLinked() {
  const row = document.getElementById(location.hash.slice(1));
  if (row?.matches(".row")) row.open = true;
}
addEventListener("hashchange", openLinked);
openLinked();
