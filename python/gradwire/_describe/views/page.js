// Colours, and what the reader can do.
const BOXES_AT_FIRST = 40;
const MOST_BOXES = 5000;
const SCROLL_BAR = 18;
const SMALLEST_READABLE = 0.7;

// What a finding is about, and each call around that.
function keysOf(finding) {
  const key = finding.op === null ? `v${finding.value}` : `o${finding.op}`;
  return [key, ...callsAround(key)];
}

// A healthy network has units that a small batch leaves off, so those are not shown in red.
const styleOf = (finding) => (finding.kind === "dead units" ? "" : "alarm");
const flagged = new Set(data.findings.filter(styleOf).flatMap(keysOf));

const MEASURES = {
  FLOPs: (row) => row.flops,
  "Saved bytes": (row) => row.saved_bytes,
  "Cut bytes": (row) => row.cut_bytes,
  "Activation std": (row) => row.activation?.std,
  "Gradient norm": (row) => row.gradient?.norm,
};
// Whether what a measure sums up has a NaN, or an infinity that is no mask.
const SPOILED = {
  "Activation std": (row) => row.is_spoiled,
  "Gradient norm": (row) => row.gradient?.nans > 0 || row.gradient?.infinities > 0,
};
const ranges = new Map();
for (const [name, read] of Object.entries(MEASURES)) {
  const sizes = [...data.modules, ...data.ops].map(read).filter((size) => size > 0);
  sizes.sort((a, b) => a - b);
  if (sizes.length) ranges.set(name, [Math.log(sizes[0]), Math.log(sizes.at(-1))]);
}

const HUES = [
  [/Conv|Linear|Embedding/, 215],
  [/Norm/, 150],
  [/ReLU|GELU|SiLU|ELU|Tanh|Sigmoid|Softmax|Activation/, 40],
  [/Pool/, 185],
  [/Attention/, 320],
  [/Dropout|Flatten/, 80],
];

function colourOf(key) {
  const row = rowOf(key);
  if (state.colour === "Class") {
    const hue = HUES.find(([pattern]) => pattern.test(row.class))?.[1] ?? 260;
    return key[0] === "m" ? `hsl(${hue} 70% var(--tone))` : "var(--paper)";
  }
  if (SPOILED[state.colour]?.(row)) return "color-mix(in srgb, var(--alarm) 60%, var(--paper))";
  const size = MEASURES[state.colour](row);
  const [low, high] = ranges.get(state.colour);
  const share = size > 0 ? 8 + (62 * (Math.log(size) - low)) / (high - low || 1) : 0;
  return `color-mix(in srgb, #f97316 ${Math.max(share, 0)}%, var(--paper))`;
}

function select(key) {
  document.getElementById(state.selected)?.classList.remove("selected");
  state.selected = key;
  document.getElementById(key)?.classList.add("selected");
  showDetails();
}

function redraw() {
  drawGraph();
  showDetails();
}

function toggle(key) {
  if (!(key in data.levels)) return;
  const place = () => document.querySelector(`#${key} > rect`).getBoundingClientRect();
  const before = place();
  if (!state.open.delete(key)) state.open.add(key);
  redraw();
  // Its neighbours have moved, and it stays where the reader is looking.
  const after = place();
  const shift = (after.left + after.right - before.left - before.right) / 2;
  document.getElementById("view").scrollBy(shift, after.top - before.top);
  document.getElementById(key).focus({ preventScroll: true });
}

function reveal(key) {
  for (const call of callsAround(key)) if (call in data.levels) state.open.add(call);
  drawGraph();
  select(key);
  const block = state.open.has(key) ? "start" : "center";
  document.getElementById(key)?.scrollIntoView({ block, inline: "center" });
}

// Boxes lie inside each other, and only the innermost one is to hear an event.
const withoutBubbling = (act) => (event) => {
  event.stopPropagation();
  act(event);
};

function listenersOf(key) {
  return {
    click: withoutBubbling(() => select(key)),
    dblclick: withoutBubbling(() => toggle(key)),
    keydown: withoutBubbling((event) => {
      if (event.key === "Enter") select(key);
      if (event.key === "Escape") select(null);
      if (event.key === " ") {
        event.preventDefault();
        toggle(key);
      }
    }),
  };
}

// Opens one depth after another, for as long as the boxes are few enough.
function openUpTo(most, layersToo) {
  state.open.clear();
  const isWorthOpening = (key) =>
    key in data.levels && (layersToo || data.levels[key].keys.some((inner) => inner[0] === "m"));
  let keys = data.levels.top.keys;
  let count = 0;
  while ((keys = keys.filter(isWorthOpening)).length) {
    const inside = keys.flatMap((key) => data.levels[key].keys.slice(1, -1));
    count += inside.length;
    if (count > most && (state.open.size || count > MOST_BOXES)) break;
    keys.forEach((key) => state.open.add(key));
    keys = inside;
  }
  redraw();
}

function findNext(text) {
  const wanted = text.toLowerCase();
  const keys = [...data.modules.map((row) => `m${row.index}`), ...data.ops.map((row) => `o${row.index}`)];
  const names = (key) => [nameOf(key), key[0] === "m" ? rowOf(key).class : rowOf(key).node];
  const matches = keys.filter((key) => names(key).some((name) => name?.toLowerCase().includes(wanted)));
  const exact = matches.find((key) => nameOf(key) === text);
  const next = matches[(matches.indexOf(state.selected) + 1) % matches.length];
  if (wanted && next) reveal(exact && !matches.includes(state.selected) ? exact : next);
}

function zoom(factor) {
  const view = document.getElementById("view");
  const middle = (view.scrollTop + view.clientHeight / 2) * factor;
  state.zoom *= factor;
  drawGraph();
  view.scrollTop = middle - view.clientHeight / 2;
}

// The zooms at which the window shows the graph's width, and all of it.
function fittingZooms() {
  const view = document.getElementById("view");
  const { width, height } = document.getElementById("graph").viewBox.baseVal;
  const wide = Math.min((view.offsetWidth - SCROLL_BAR) / width, 1);
  return [wide, Math.min(wide, (view.offsetHeight - SCROLL_BAR) / height)];
}

// A second time it fits only the width, which suits a deep network.
function fit() {
  const [wide, whole] = fittingZooms();
  zoom((Math.abs(state.zoom - whole) < 1e-6 ? wide : whole) / state.zoom);
}

function control(id, listeners) {
  for (const [name, act] of Object.entries(listeners)) document.getElementById(id).addEventListener(name, act);
}

function colourBy(measure) {
  state.colour = measure;
  drawGraph();
}

document.title = (data.modules[0]?.path === "" && data.modules[0].class) || "Network";
fill(document.getElementById("title"), {}, [document.title]);
fill(document.getElementById("summary"), { title: data.summary }, [data.summary]);
control("view", { click: () => select(null) });
control("expand", { click: () => openUpTo(MOST_BOXES, true) });
control("collapse", { click: () => openUpTo(0, false) });
control("fit", { click: fit });
control("smaller", { click: () => zoom(1 / 1.25) });
control("larger", { click: () => zoom(1.25) });
control("search", { keydown: (event) => event.key === "Enter" && findNext(event.target.value) });
control("colour", { change: (event) => colourBy(event.target.value) });
for (const name of ["Class", ...ranges.keys()]) {
  document.getElementById("colour").add(new Option(`Colour: ${name === "FLOPs" ? name : name.toLowerCase()}`, name));
}
openUpTo(BOXES_AT_FIRST, false);
state.zoom = Math.max(fittingZooms()[0], SMALLEST_READABLE);
drawGraph();
document.querySelector(".box")?.scrollIntoView({ block: "nearest", inline: "center" });
