// Draws the graph. Python gives each box a row and a column; here they move apart to fit.
const ROW_GAP = 18;
const COLUMN_GAP = 16;
const SMALLEST_STEP = 8;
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

// A box reaches `left` and `right` of the point at which edges enter and leave it.
function measure(key) {
  if (key === "in" || key === "out") return { key, left: 0, right: 0, height: 0 };
  const lines = linesOf(key);
  if (isMinor(key)) {
    const half = widthOf(`${lines.name}  ${lines.under}`, "11px") / 2 + 10;
    return { key, lines, left: half, right: half, height: 18 };
  }
  const toggle = key in data.levels ? 24 : 0;
  const title = widthOf(lines.name, "600 12px") + widthOf(lines.kind, "12px") + toggle + 20;
  if (!state.open.has(key)) {
    const half = Math.max(title, widthOf(lines.under, "11px") + toggle + 20, 64) / 2;
    return { key, lines, left: half, right: half, height: 38 };
  }
  const inner = arrange(key);
  const margin = Math.max(12, (title - inner.left - inner.right) / 2);
  return { key, lines, inner, left: inner.left + margin, right: inner.right + margin, height: inner.height + HEADING };
}

// The marks in each row or each column, from the first to the last.
function groupedBy(marks, field) {
  const groups = [];
  for (const mark of marks) (groups[mark[field]] ??= []).push(mark);
  return Object.values(groups);
}

// Moves each column to the right until its marks are clear of those before them in their rows.
function spread(marks) {
  const reach = [];
  let x = 0;
  for (const column of groupedBy(marks, "column")) {
    for (const mark of column) x = Math.max(x, (reach[mark.row] ?? -Infinity) + COLUMN_GAP + mark.left);
    for (const mark of column) {
      mark.x = x;
      reach[mark.row] = x + mark.right;
    }
    x += SMALLEST_STEP;
  }
}

// The points at which an edge passes the rows between its ends. They share a column, so it is straight.
function waypoints(column, firstRow, count) {
  return Array.from({ length: count }, (_, step) => ({ row: firstRow + step, column, left: 0, right: 0 }));
}

// Places the contents of an open box. Edges enter and leave them in the first column, where x is 0.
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
  let y = 0;
  for (const row of groupedBy(marks, "row")) {
    const height = largest(row, (mark) => mark.height ?? 0);
    for (const mark of row) Object.assign(mark, { top: y, bottom: y + height });
    y += height + ROW_GAP;
  }
  const left = largest(marks, (mark) => mark.left - mark.x);
  const right = largest(marks, (mark) => mark.right + mark.x);
  return { boxes, lines, left, right, height: y - ROW_GAP };
}

function drawEdge({ start, end, points }) {
  let [x, y] = [start.x, start.bottom];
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
      ? svg("g", { transform: `translate(0,${HEADING})` }, drawLevel(inner))
      : svg("text", { class: "under", x, y: 31 }, lines.under),
    svg("text", { x, y: 16 }, svg("tspan", { class: "name" }, lines.name), lines.kind),
  ];
}

function drawBox(box) {
  const { key, inner } = box;
  const marks = { open: inner, value: key[0] === "v", minor: isMinor(key), flagged: !inner && flagged.has(key) };
  const classes = ["box", ...Object.keys(marks).filter((name) => marks[name])].join(" ");
  const look = { class: classes, transform: `translate(${box.x},${box.top})`, style: `--fill: ${colourOf(key)}` };
  const button = { id: key, tabindex: 0, role: "button", "aria-label": nameOf(key) };
  return svg(
    "g",
    { ...look, ...button, ...listenersOf(key) },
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
  const [width, height] = [top.left + top.right + 48, top.height + 12];
  const viewBox = `${-top.left - 24} -6 ${width} ${height}`;
  fill(document.getElementById("graph"), { viewBox, width: width * state.zoom, height: height * state.zoom }, drawLevel(top));
  document.getElementById(state.selected)?.classList.add("selected");
}
