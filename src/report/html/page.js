"use strict";
// Draws the layers. Names from the model are only ever set as text.

const byId = (id) => document.getElementById(id);
const layers = JSON.parse(byId("layers").dataset.layers).map((layer, place) => ({ ...layer, place }));
const suspects = [...document.querySelectorAll("#suspects button")];
const suspectPlaces = suspects.map((button) => Number(button.dataset.layer));
const EXACT = 140;
let chosen = layers[suspectPlaces[0] ?? 0];

const short = (value) => String(Number(value.toPrecision(3))).replace("-", "−");
const decibels = (sqnr) => (sqnr >= EXACT ? "exact" : sqnr.toFixed(1));
const percent = (share) => (share >= 1e-4 ? `${(100 * share).toFixed(2)}%` : share ? "<0.01%" : "0");
// Names differ most at their ends.
const tail = (text) => (text.length > 28 ? `…${text.slice(-27)}` : text);
const span = ([min, max]) => `${short(min)} … ${short(max)}`;
const least = (values) => values.reduce((a, b) => Math.min(a, b));
const greatest = (values) => values.reduce((a, b) => Math.max(a, b));

function add(parent, tag, attributes = {}, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// About `count` round numbers from `low` to `high`.
function ticks([low, high], count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// Empties a chart, draws its axes, and returns the scales from data to pixels.
function frame(id, xs, ys, { xTicks = [], yTicks = [], unit = "" }) {
  const svg = byId(id);
  const { width, height } = svg.getBoundingClientRect();
  const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
  const x = scale(xs, yTicks.length ? 44 : 12, width - 16);
  const y = scale(ys, height - 20, 8);
  const box = (kind, [left, right], [bottom, top]) =>
    add(svg, "rect", {
      class: kind,
      x: x(left),
      y: y(top),
      width: Math.max(x(right) - x(left), 0.8),
      height: Math.max(y(bottom) - y(top), 0.8),
    });
  svg.replaceChildren();
  for (const tick of yTicks) {
    add(svg, "line", { class: "grid", x1: x(xs[0]), x2: x(xs[1]), y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: 38, y: y(tick) + 4, "text-anchor": "end" }, short(tick) + unit);
  }
  for (const tick of xTicks) add(svg, "text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, short(tick));
  return { svg, x, y, box };
}

function drawNetwork() {
  const figures = layers.flatMap((layer) => [layer.sqnr, own(layer)]).filter((sqnr) => sqnr !== null && sqnr < EXACT);
  // A few nearly exact layers must not flatten the rest.
  const high = figures.sort((a, b) => a - b)[Math.floor(figures.length * 0.9)] ?? EXACT;
  const ys = [Math.min(0, 10 * Math.floor((figures[0] ?? 0) / 10)), 10 * Math.ceil(high / 10 + 0.3)];
  const xs = [-0.5, layers.length - 0.5];
  const xTicks = ticks(xs, 12).filter(Number.isInteger);
  const { svg, x, y, box } = frame("network", xs, ys, { xTicks, yTicks: ticks(ys, 6), unit: " dB" });
  const level = (sqnr) => y(Math.min(sqnr, ys[1]));

  const matched = layers.filter((layer) => layer.sqnr !== null);
  if (matched.length) {
    const points = matched.map((layer) => `${x(layer.place)},${level(layer.sqnr)}`).join(" ");
    const floor = (layer) => `${x(layer.place)},${y(ys[0])}`;
    add(svg, "polygon", { class: "area", points: `${floor(matched[0])} ${points} ${floor(matched.at(-1))}` });
    add(svg, "polyline", { class: "accumulated", points });
  }
  add(svg, "line", { class: "cursor", x1: x(chosen.place), x2: x(chosen.place), y1: y(ys[0]), y2: y(ys[1]) });
  for (const layer of layers) {
    const dot = (kind, r, sqnr) => add(svg, "circle", { class: kind, r, cx: x(layer.place), cy: level(sqnr) });
    if (own(layer) !== null && own(layer) < EXACT) dot("own", layers.length > 150 ? 2.2 : 3.5, own(layer));
    if (suspectPlaces.includes(layer.place)) dot("suspect", 5.5, layer.sqnr ?? own(layer));
    const target = box("target", [layer.place - 0.5, layer.place + 0.5], ys);
    add(target, "title", {}, `${layer.name}\n${facts(layer)}`);
    target.onclick = () => choose(layer);
  }
}

// The lower of what the layer's rounded output and its rounded weights leave.
function own(layer) {
  const figures = [layer.own_sqnr, layer.weight_sqnr].filter((sqnr) => sqnr !== null);
  return figures.length ? least(figures) : null;
}

function facts(layer) {
  const figures = { accumulated: layer.sqnr, own: layer.own_sqnr, weights: layer.weight_sqnr };
  const known = Object.entries(figures).filter(([, sqnr]) => sqnr !== null);
  const told = known.map(([name, sqnr]) => `${name} ${decibels(sqnr)}${sqnr < EXACT ? "\u00a0dB" : ""}`);
  return [layer.op, `${layer.precision} ${layer.shape.join("×")}`, ...told].join(" · ");
}

function drawDetail() {
  const { histogram, range, channel_ranges: channels, sources } = chosen;
  const { start, width, counts } = histogram;
  byId("detail-name").textContent = chosen.name;
  byId("detail-facts").textContent = facts(chosen);
  const cited = sources.map(({ name, kind, stack }) => [kind ? `${name} (${kind})` : name, ...stack].join("\n  "));
  byId("stack").textContent = cited.join("\n") || "Added by the converter";

  const ends = [start, start + Math.max(width * counts.length, 1e-9), ...(range ?? [])];
  const values = [least(ends), greatest(ends)];
  const heights = [0, Math.log1p(greatest([1, ...counts]))];
  const bins = frame("histogram", values, heights, { xTicks: ticks(values, 6) });
  if (range) bins.box("range", range, heights);
  counts.forEach((count, bin) => {
    const [left, right] = [start + bin * width, start + (bin + 1) * width];
    const isOutside = range && (right <= range[0] || left > range[1]);
    if (count) bins.box(isOutside ? "outside" : "bar", [left, right - 0.15 * width], [0, Math.log1p(count)]);
  });

  const all = [0, chosen.shape.at(-1) ?? 1];
  const joined = all[1] / channels.length;
  const bars = frame("channels", all, values, { xTicks: ticks(all, 6).filter(Number.isInteger), yTicks: ticks(values, 4) });
  if (range) bars.svg.prepend(bars.box("range", all, range));
  channels.forEach((ends, index) => bars.box("bar", [(index + 0.12) * joined, (index + 0.88) * joined], ends));
}

// Each column's heading, what it sorts by, and how it shows that.
const columns = [
  ["#", (layer) => layer.place, String],
  ["Layer", (layer) => layer.name, tail],
  ["Op", (layer) => layer.op, String],
  ["Line", (layer) => layer.location, (location) => tail(location.split(/[\\/]/).at(-1))],
  ["Precision", (layer) => layer.precision, String],
  ["Range", (layer) => layer.range && layer.range[1] - layer.range[0], (_, layer) => span(layer.range)],
  ["Clipped", (layer) => layer.clipped, percent],
  ["Own dB", own, decibels],
  ["Accum. dB", (layer) => layer.sqnr, decibels],
];
// Text may wrap, so that the figures stay in view.
const alignment = (column) => (column >= 5 ? "number" : [1, 2, 3].includes(column) ? "name" : "");
const body = byId("layers").tBodies[0];

const rows = layers.map((layer) => {
  const row = add(body, "tr", { tabindex: 0, title: layer.sources.map((source) => source.name).join("\n") });
  columns.forEach(([, key, show], column) => {
    add(row, "td", { class: alignment(column) }, key(layer) === null ? "–" : show(key(layer), layer));
  });
  row.onfocus = row.onclick = () => choose(layer);
  return row;
});

columns.forEach(([heading, key], column) => {
  const cell = add(byId("layers").tHead.rows[0], "th", { class: alignment(column) });
  add(cell, "button", {}, heading).onclick = () => {
    const sign = cell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of cell.parentNode.cells) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    // What is unknown comes last, either way.
    const order = (a, b) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b));
    for (const layer of [...layers].sort((a, b) => order(key(a), key(b)))) body.append(rows[layer.place]);
  };
});

byId("filter").oninput = (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const { place, name, op, precision, sources } of layers) {
    const text = [name, op, precision, ...sources.flatMap((source) => [source.name, ...source.stack])].join(" ");
    rows[place].hidden = !words.every((word) => text.toLowerCase().includes(word));
  }
};

function choose(layer) {
  rows[chosen.place].classList.remove("chosen");
  chosen = layer;
  const [row, list] = [rows[layer.place], document.querySelector(".scroll")];
  row.classList.add("chosen");
  const offset = row.offsetTop - list.scrollTop;
  if (offset < 0 || offset > list.clientHeight - row.offsetHeight) list.scrollTop = row.offsetTop - list.clientHeight / 2;
  drawNetwork();
  drawDetail();
}

suspects.forEach((button, rank) => {
  button.onclick = () => {
    choose(layers[suspectPlaces[rank]]);
    byId("detail").scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
});
window.onresize = () => choose(chosen);
choose(chosen);
