// Elements and numbers. Strings only ever become text nodes, so nothing a model wrote is read as markup.

const RUN_COLORS = ["#3b76d9", "#e0762b", "#24a082", "#b05bd0", "#d8486c", "#a08c1f", "#2aa5c4", "#7d8594"];
const runColor = (index) => RUN_COLORS[index % RUN_COLORS.length];
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  return fill(node, children);
}

const el = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (...text) => el("p", { class: "note" }, text);
const swatch = (color) => el("i", { class: "swatch", style: `background:${color}` });
const heading = (title, run) => el("h2", {}, title, run && el("small", {}, run.name));

function table(header, rows) {
  const line = (tag, cells) =>
    el(
      "tr",
      {},
      cells.map((cell) => el(tag, {}, cell)),
    );
  return el(
    "table",
    {},
    el("thead", {}, line("th", header)),
    el(
      "tbody",
      {},
      rows.map((row) => line("td", row)),
    ),
  );
}

// `options` holds [value, label] pairs.
function select(label, options, onchange) {
  const choices = options.map(([value, text]) => el("option", { value }, text));
  const input = el("select", { "aria-label": label, onchange: () => onchange(input.value) }, choices);
  return el("label", {}, label, input);
}

function number(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

const signed = (value) => (value > 0 ? "+" : "") + number(value, 3);
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

function duration(seconds) {
  if (seconds < 120) return `${number(seconds, 3)} s`;
  return seconds < 7200 ? `${number(seconds / 60, 3)} min` : `${number(seconds / 3600, 3)} h`;
}

function showTip(event, ...lines) {
  const tip = fill(
    byId("tip"),
    lines.flat().map((line) => line && el("div", {}, line)),
  );
  tip.hidden = false;
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
