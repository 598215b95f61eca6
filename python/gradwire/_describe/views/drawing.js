// Draws the graph. Python gives each box a row and a column; here they move apart to fit.
const ROW_GAP = 18;
const COLUMN_GAP = 16;
const HEADING = 20;
const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

function clipped(text) {
  return text.length > 56 ? `${text.slice(0, 55)}\u2026` : text;
}

function linesOf(key) {
  const row = rowOf(key);
  const shapes = key[0] === "v" ? [row.shape] : row.output_shapes.slice(0, 1);
  const above = row.parent === null || key[0] !== "m" ? "" : data.modules[row.parent].path;
  const name = nameOf(key);
  const isInside = above && name.startsWith(`${above}.`);
  return {
    name: clipped(isInside && !state.open.has(key) ? name.slice(above.length + 1) : name),
    kind: clipped(key[0] === "m" && row.class ? `  ${row.class}` : ""),
    under: clipped(shapes.map(shapeText).join("")),
  };
}

// A box reaches `left` and `right` of where edges enter it, and they leave at `exit`.
function measure(key) {
  if (key === "in" || key === "out") return { key, left: 0, right: 0, height: 0, exit: 0 };
  const lines = linesOf(key);
  if (isMinor(key)) {
    const half = widthOf(`${lines.name}  ${lines.under}`, "11px") / 2 + 10;
    return { key, lines, left: half, right: half, height: 18, exit: 0 };
  }
  const toggle = key in data.levels ? 24 : 0;
  const title = widthOf(lines.name, "600 12px") + widthOf(lines.kind, "12px") + toggle + 20;
  if (!state.open.has(key)) {
    const half = Math.max(title, widthOf(lines.under, "11px") + toggle + 20, 64) / 2;
    return { key, lines, left: half, right: half, height: 38, exit: 0 };
  }
  const inner = arrange(key);
  const entry = inner.boxes[0].x;
  const margin = Math.max(12, (title - (inner.right - inner.left)) / 2);
  const [left, right] = [entry - inner.left + margin, inner.right - entry + margin];
  const exit = inner.boxes.at(-1).x - entry;
  return { key, lines, inner, left, right, height: inner.height + HEADING, exit };
}

// Keeps the order of the columns, and gives each as much room as its rows need.
function spread(marks) {
  const columns = new Map();
  for (const mark of marks) {
    if (!columns.has(mark.column)) columns.set(mark.column, []);
    columns.get(mark.column).push(mark);
  }
  const reach = [];
  let x = 0;
  let previous = null;
  for (const column of [...columns.keys()].sort((a, b) => a - b)) {
    const group = columns.get(column);
    x += previous === null ? 0 : Math.min(column - previous, 8);
    for (const mark of group) {
      if (mark.row in reach) x = Math.max(x, reach[mark.row] + COLUMN_GAP + mark.left);
    }
    for (const mark of group) {
      mark.x = x;
      reach[mark.row] = x + mark.right;
    }
    previous = column;
  }
}

// The points at which an edge passes the rows between its ends. They share a column, so it is straight.
function waypoints(column, firstRow, count) {
  return Array.from({ length: count }, (_, step) => ({ row: firstRow + step, column, left: 0, right: 0 }));
}

function arrange(key) {
  const { keys, rows, columns, edges, lanes } = data.levels[key];
  const boxes = keys.map((inner, at) => ({ ...measure(inner), row: rows[at], column: columns[at] }));
  const lines = edges.map(([start, end], at) => ({
    start: boxes[start],
    end: boxes[end],
    points: waypoints(lanes[at], rows[start] + 1, rows[end] - rows[start] - 1),
  }));
  const marks = [...boxes, ...lines.flatMap((line) => line.points)];
  spread(marks);
  const marksByRow = [];
  for (const mark of marks) (marksByRow[mark.row] ??= []).push(mark);
  let y = 0;
  for (const row of marksByRow) {
    const height = row.reduce((most, mark) => Math.max(most, mark.height ?? 0), 0);
    for (const mark of row) Object.assign(mark, { top: y, bottom: y + height });
    y += height + ROW_GAP;
  }
  return {
    boxes,
    lines,
    left: marks.reduce((least, mark) => Math.min(least, mark.x - mark.left), 0),
    right: marks.reduce((most, mark) => Math.max(most, mark.x + mark.right), 0),
    height: Math.max(y - ROW_GAP, 0),
  };
}

function drawEdge({ start, end, points }) {
  let [x, y] = [start.x + start.exit, start.bottom];
  let path = `M${x},${start.top + start.height}V${y}`;
  const tip = end.key === "out" ? 0 : 5;
  const last = { x: end.x, top: end.top - tip, bottom: end.top - tip };
  for (const point of [...points, last]) {
    const middle = (y + point.top) / 2;
    path += `C${x},${middle} ${point.x},${middle} ${point.x},${point.top}V${point.bottom}`;
    [x, y] = [point.x, point.bottom];
  }
  const arrow = tip > 0 && svg("path", { class: "arrow", d: `M${x - 3.5},${y}h7l-3.5,${tip}z` });
  return [svg("path", { class: "edge", d: path }), arrow];
}

function drawToggle(box) {
  const click = withoutBubbling(() => toggle(box.key));
  return svg(
    "g",
    { class: "toggle", transform: `translate(${box.right - 22},5)`, click },
    svg("rect", { width: 16, height: 16, rx: 4 }),
    svg("text", { x: 8, y: 12, "text-anchor": "middle" }, box.inner ? "\u2212" : "+"),
  );
}

function drawContents({ key, lines, inner, left }) {
  const x = 10 - left;
  if (isMinor(key)) return svg("text", { class: "under", x, y: 13 }, `${lines.name}  ${lines.under}`);
  return [
    inner
      ? svg("g", { transform: `translate(${-inner.boxes[0].x},${HEADING})` }, drawLevel(inner))
      : svg("text", { class: "under", x, y: 31 }, lines.under),
    svg("text", { x, y: 16 }, svg("tspan", { class: "name" }, lines.name), lines.kind),
  ];
}

function drawBox(box) {
  const { key, inner } = box;
  const marks = {
    open: inner,
    value: key[0] === "v",
    minor: isMinor(key),
    flagged: !inner && flagged.has(key),
  };
  const classes = Object.keys(marks).filter((name) => marks[name]);
  return svg(
    "g",
    {
      id: key,
      class: ["box", ...classes].join(" "),
      transform: `translate(${box.x},${box.top})`,
      style: `--fill: ${colourOf(key)}`,
      tabindex: 0,
      role: "button",
      "aria-label": nameOf(key),
      ...listenersOf(key),
    },
    svg("rect", { x: -box.left, width: box.left + box.right, height: box.height, rx: 7 }),
    drawContents(box),
    key in data.levels && drawToggle(box),
  );
}

function drawLevel({ boxes, lines }) {
  return [lines.flatMap(drawEdge), boxes.filter((box) => box.lines).map(drawBox)];
}

function drawGraph() {
  const top = arrange("top");
  const [width, height] = [top.right - top.left + 48, top.height + 48];
  const graph = document.getElementById("graph");
  graph.replaceChildren();
  const viewBox = `${top.left - 24} -24 ${width} ${height}`;
  fill(graph, { viewBox, width: width * state.zoom, height: height * state.zoom }, drawLevel(top));
  document.getElementById(state.selected)?.classList.add("selected");
}
