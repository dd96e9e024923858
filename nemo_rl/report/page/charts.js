// Lines and stacked bars, as SVG.

const HEIGHT = 210;
const MARGIN = { left: 52, right: 24, top: 10, bottom: 24 };

function ticks(low, high, smallestGap = 0) {
  const rough = (high - low) / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallestGap, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

// An empty chart with its axes, and the scales to draw in it.
function frame(width, [left, right], [bottom, top]) {
  const x = (step) => MARGIN.left + ((step - left) / (right - left)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => MARGIN.top + ((top - value) / (top - bottom)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const node = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img" },
    ticks(bottom, top).map((value) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, number(value, 6)),
    ]),
    ticks(left, right, 1).map((step) =>
      svg("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step)),
    ),
  );
  return { node, x, y };
}

// A curve that hardly moves is drawn flat, and its rounding noise is not blown up.
function paddedRange(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const pad = Math.max((high - low) * 0.06, Math.abs(high) * 0.002) || 1;
  return [low - pad, high + pad];
}

function drawLine({ node, x, y }, { curve, color }) {
  const points = (values) => values.map((value, index) => `${x(curve.steps[index])},${y(value)}`);
  if (curve.low) {
    const band = [...points(curve.high), ...points(curve.low).reverse()];
    node.append(svg("polygon", { points: band.join(" "), fill: color, opacity: 0.16 }));
  }
  node.append(svg("polyline", { class: "line", points: points(curve.mean).join(" "), stroke: color }));
  if (curve.steps.length > 40) return;
  curve.mean.forEach((value, i) =>
    node.append(svg("circle", { cx: x(curve.steps[i]), cy: y(value), r: 2.5, fill: color })),
  );
}

// Each line is {name, color, curve}.
function lineChart(lines, lastStep) {
  const values = lines.flatMap(({ curve }) => (curve.low ? [...curve.low, ...curve.high] : curve.mean));
  const chart = frame(400, [0, Math.max(lastStep, 1)], paddedRange(values));
  const { node, x } = chart;
  for (const line of lines) drawLine(chart, line);
  const cursor = node.appendChild(svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }));
  node.addEventListener("pointerleave", hideTip);
  node.addEventListener("pointermove", (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(node.getScreenCTM().inverse()).x;
    const readings = lines.map(({ name, color, curve }) => {
      const distances = curve.steps.map((step) => Math.abs(x(step) - at));
      const i = distances.indexOf(Math.min(...distances));
      const range = curve.low ? ` (${number(curve.low[i])} to ${number(curve.high[i])})` : "";
      return el(
        "span",
        {},
        swatch(color),
        el("b", {}, number(curve.mean[i], 6)),
        `${range} at step ${curve.steps[i]} · ${name}`,
      );
    });
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, at);
    showTip(event, readings);
  });
  return node;
}

// `kinds` gives each part's [label, color], from the bottom up.
function barChart({ spans, parts }, kinds, format) {
  const names = Object.keys(kinds).filter((name) => parts[name]);
  const tallest = Math.max(...spans.map((_, index) => sum(names.map((name) => parts[name][index]))));
  const { node, x, y } = frame(800, [spans[0][0] - 0.5, spans.at(-1)[1] + 0.5], [0, tallest * 1.05 || 1]);
  spans.forEach(([first, last], index) => {
    const room = x(last + 0.5) - x(first - 0.5);
    const width = Math.min(room * 0.84, 64);
    let top = 0;
    const blocks = names.map((name) => {
      const base = y(top);
      top += parts[name][index];
      return svg("rect", {
        x: x((first + last) / 2) - width / 2,
        width,
        y: y(top),
        height: base - y(top),
        fill: kinds[name][1],
      });
    });
    const reading = (name) =>
      el("span", {}, swatch(kinds[name][1]), el("b", {}, format(parts[name][index])), ` ${kinds[name][0]}`);
    const title = first === last ? `Step ${first}` : `Mean of steps ${first} to ${last}`;
    const onpointermove = (event) => showTip(event, title, names.map(reading));
    node.append(svg("g", { class: "bar", onpointermove, onpointerleave: hideTip }, blocks));
  });
  return node;
}

// One bar split by share, over a table of the same numbers.
function shares(totals, kinds, header, format) {
  const names = Object.keys(kinds).filter((name) => name in totals);
  const whole = sum(names.map((name) => totals[name]));
  const slice = (name) => el("i", { style: `width:${percent(totals[name], whole)};background:${kinds[name][1]}` });
  const row = (name) => [[swatch(kinds[name][1]), kinds[name][0]], format(totals[name]), percent(totals[name], whole)];
  return [el("div", { class: "shares" }, names.map(slice)), table([...header, "Share"], names.map(row))];
}
