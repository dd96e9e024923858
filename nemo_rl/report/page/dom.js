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
const dim = (text) => el("span", { class: "dim" }, text);
const card = (...children) => el("div", { class: "card" }, children);
const errorView = (error) => el("pre", { class: "error" }, error);
const rowChip = ([row, step]) => el("span", { class: "chip" }, `row ${row}`, step !== null && dim(` step ${step}`));
const swatch = (color) => el("i", { class: "swatch", style: `background:${color}` });
const heading = (title, run) => el("h2", {}, title, run && el("small", {}, run.name));

function table(header, rows) {
  const line = (tag, cells) =>
    el(
      "tr",
      {},
      cells.map((cell) => el(tag, {}, cell)),
    );
  const body = rows.map((row) => line("td", row));
  return el("table", {}, el("thead", {}, line("th", header)), el("tbody", {}, body));
}

// On Back, a browser restores a control's earlier value and tells no one, unless its autocomplete is off.
function labelled(label, control) {
  control.setAttribute("autocomplete", "off");
  control.setAttribute("aria-label", label);
  return el("label", {}, label, control);
}

const asOptions = (values) => values.map((value) => [value, value]);

// `options` holds [value, text] pairs.
function select(label, options, onchange) {
  const choices = options.map(([value, text]) => el("option", { value }, text));
  return labelled(label, el("select", { onchange: (event) => onchange(event.target.value) }, choices));
}

// `handlers` has functions by event, such as `oninput`. Each is called with the input's value.
function input(label, type, handlers) {
  const control = el("input", { type });
  for (const [name, handler] of Object.entries(handlers)) control[name] = () => handler(control.value);
  return labelled(label, control);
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
  const rows = lines.flat().map((line) => el("div", {}, line));
  const tip = fill(byId("tip"), rows);
  tip.hidden = false;
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
