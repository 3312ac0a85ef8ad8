// Builds elements and opens the packed parts. Text only ever enters the page as a text node.

const COLOURS = [
  "#2a62c9",
  "#e8871e",
  "#2a9d78",
  "#8a5cd0",
  "#d9b310",
  "#e07ab8",
  "#3fb1d6",
  "#d8443a",
  "#8c6239",
  "#34495e",
];
const INK = "#1b2430",
  SOFT = "#5d6877",
  FAINT = "#e9ecf0",
  GREY = "#aab2bd";
const EVENT = "#b85c00",
  BAD = "#c0362c",
  PARTING = "#7d4fc2";
const FONT = "Inter, system-ui, Helvetica, Arial, sans-serif";

const colour = (index) => (index < 0 ? GREY : COLOURS[index % COLOURS.length]);
const present = (child) => child !== null && child !== undefined && child !== false && child !== "";

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (present(child)) node.append(child);
  return node;
}

function dress(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

/** `el("p.note", {title: "..."}, "text", child)`. The attributes may be left out. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  return dress(node, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

function svg(tag, attributes, ...children) {
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function unpack(name) {
  const packed = atob(document.getElementById(`part-${name}`).textContent);
  const bytes = new Uint8Array(packed.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return value.toExponential(2);
  const digits = size >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return (value || 0).toLocaleString("en-US", digits).replace("-", "−");
}

/** The sum of some costs, which is unknown if any of them is. */
function money(...costs) {
  if (costs.some((cost) => typeof cost !== "number")) return "unknown";
  const total = costs.reduce((a, b) => a + b, 0);
  const digits =
    total && total < 0.1
      ? { minimumSignificantDigits: 2, maximumSignificantDigits: 2 }
      : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return total.toLocaleString("en-US", digits);
}

const count = (n, noun, plural = `${noun}s`) => `${number(n)} ${n === 1 ? noun : plural}`;
const percent = (share) =>
  `${(100 * share).toFixed(!share || share >= 0.095 ? 0 : share >= 0.0095 ? 1 : 2)}%`;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const short = (text, n) => (text.length > n ? `${text.slice(0, n - 1)}…` : text);
const dotted = (...parts) => parts.filter(present).join(" · ");

/** The index of the last of `length` ascending keys that is at most `wanted`, or -1. */
function lastUpTo(length, key, wanted) {
  let low = 0,
    high = length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(middle) <= wanted) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** A track is a tick, the value from then on, a later tick, and so on. */
function valueAt(track, tick) {
  return track?.[2 * lastUpTo(track.length / 2, (i) => track[2 * i], tick) + 1];
}

const valuesOf = (track) => track.filter((_, i) => i % 2);

function card(id, title, controls, ...content) {
  return el("section.card", { id }, el("div.head", el("h2", title), controls), content);
}

function masthead(title, lines, figures) {
  const items = figures
    .filter(Boolean)
    .map(([name, value]) => el("div", el("dt", name), el("dd", value)));
  return el("header", el("div", el("h1", title), lines), el("dl.figures", items));
}

function menu(label, options, chosen, onchange) {
  const select = el("select", { "aria-label": label, onchange: () => onchange(select.value) });
  fill(
    select,
    options.map(([value, text]) => el("option", { value }, text)),
  );
  select.value = chosen;
  return select;
}

const swatch = (background) => el("i.swatch", { style: `background:${background}` });
const key = (background, text) => el("span", swatch(background), text);
const lineKey = (color, text) =>
  el("span", el("i.swatch.dashed", { style: `color:${color}` }), text);
const link = (text, onclick) => el("button.link", { onclick }, text);

/** A heading that starts with # is that of a column of numbers. */
function table(headings, rows) {
  const kind = (i) => (headings[i].startsWith("#") ? ".number" : "");
  const head = el(
    "tr",
    headings.map((text, i) => el(`th${kind(i)}`, text.replace(/^#/, ""))),
  );
  const body = rows.map((row) =>
    el(
      "tr",
      row.map((cell, i) => el(`td${kind(i)}`, [cell])),
    ),
  );
  return el("div.scroll", el("table", el("thead", head), el("tbody", body)));
}

const piece = (share, background) =>
  el("i", { style: `width:${100 * share}%;background:${background}` });

/** Each row has a `label`, a `text`, and `parts`: pairs of an amount and a colour. */
function bars(rows) {
  const top = most(rows.map((row) => sum(row.parts.map(([amount]) => amount)))) || 1;
  return el(
    "div.bars",
    rows.map(({ label, parts, text }) => [
      label,
      el(
        "div.bar",
        parts.map(([amount, paint]) => piece(amount / top, paint)),
      ),
      el("span", text),
    ]),
  );
}

/** Puts the keyboard's focus on a node, even one that Tab does not stop at. */
function moveFocus(node) {
  if (node && node.tabIndex < 0) node.tabIndex = -1;
  node?.focus({ preventScroll: true });
}

/** The first few of a list, and a button for more. */
function some(items, first, show) {
  if (items.length <= first + 1) return items.map(show);
  const more = el(
    "p",
    link(`Show more (${number(items.length - first)})`, () => {
      const added = fill(new DocumentFragment(), some(items.slice(first), 200, show)),
        next = added.firstElementChild;
      more.replaceWith(added);
      moveFocus(next);
    }),
  );
  return [items.slice(0, first).map(show), more];
}

function download(name, type, content) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
