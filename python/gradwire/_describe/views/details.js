// The side panel: the selected item, or with none, the findings, the profiles and the cuts.
const MOST_ROWS = 200;

// A row may be false, and is then left out. With no rows there is no section.
function section(title, optionalRows) {
  const rows = optionalRows.filter(Boolean);
  if (rows.length > MOST_ROWS) rows.splice(MOST_ROWS, Infinity, [`${rows.length - MOST_ROWS} more`, ""]);
  const lines = rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell))));
  return rows.length ? [title && html("h3", {}, title), html("table", {}, lines)] : [];
}

function link(key, text, kind = "") {
  return html("button", { class: `link ${kind}`, click: () => reveal(key) }, text);
}

// Each bar has a `height` from 0 to 1, a `title` that shows on hover, and any further attributes.
function chart(kind, bars, labels) {
  const drawBar = ({ height, title, ...attributes }, x) =>
    svg("rect", { x, y: 1 - height, width: 0.88, height, ...attributes }, svg("title", {}, title));
  const viewBox = `0 0 ${bars.length} 1`;
  return [
    svg("svg", { class: `chart ${kind}`, viewBox, preserveAspectRatio: "none" }, bars.map(drawBar)),
    html("div", { class: "range" }, labels.map((label) => html("span", {}, label))),
  ];
}

// Heights are square roots, or the zeros after a ReLU would flatten every other bar.
function histogram({ histogram: counts, min, max }, kind) {
  const tallest = Math.max(...counts, 1);
  const bars = counts.map((count) => ({ height: Math.sqrt(count / tallest), title: count.toLocaleString("en") }));
  return chart(`histogram ${kind}`, bars, [numberText(min), "square-root scale", numberText(max)]);
}

function distribution(title, kind, found) {
  if (!found) return [];
  const parts = [html("h3", {}, title)];
  if (found.histogram) {
    const zeros = `${((100 * found.zeros) / found.count).toFixed(0)}% zero`;
    const measures = ["mean", "std", "norm"].map((name) => `${name} ${numberText(found[name])}`);
    parts.push(...histogram(found, kind));
    parts.push(html("p", {}, [...measures, zeros].join(", ")));
  }
  if (found.nans || found.infinities) {
    parts.push(html("p", { class: "alarm" }, `${found.nans} NaN, ${found.infinities} infinite`));
  }
  return parts;
}

function tensorRows(row, side) {
  return row[`${side}_shapes`].map((shape, at) => {
    const value = data.values[row[`${side}s`][at]];
    const text = `${shapeText(shape)} ${row[`${side}_dtypes`][at] ?? ""}`;
    return [value?.name ? link(`v${value.index}`, value.name) : side, text];
  });
}

function itemDetails(key) {
  const row = rowOf(key);
  const kind = { m: row.class, o: row.node, v: row.role }[key[0]] ?? "";
  const [around] = callsAround(key);
  const size = (title, bytes) => bytes !== null && bytes !== undefined && [title, sizeText(bytes)];
  const weights = (row.weights ?? []).map((index) => `v${index}`);
  const line = key[0] === "o" ? data.values[row.outputs[0]]?.line : row.line;
  const findings = data.findings.filter((finding) => keysOf(finding).includes(key));
  return [
    html("button", { class: "link back", click: () => select(null) }, "Overview"),
    html("h2", {}, nameOf(key)),
    html("p", { class: "faint" }, kind, around ? [" in ", link(around, nameOf(around))] : []),
    line ? html("p", { class: "faint" }, line) : null,
    findings.slice(0, 5).map((finding) => html("p", { class: styleOf(finding) }, finding.text)),
    section(null, [
      ...(key[0] === "v"
        ? [["shape", `${shapeText(row.shape)} ${row.dtype ?? ""}`], size("size", row.bytes)]
        : [...tensorRows(row, "input"), ...tensorRows(row, "output")]),
      row.parameter_count > 0 && ["parameters", row.parameter_count.toLocaleString("en")],
      row.trainable_count < row.parameter_count && ["trainable", row.trainable_count.toLocaleString("en")],
      row.flops > 0 && ["FLOPs", row.flops.toLocaleString("en")],
      row.dead_units > 0 && ["dead units", row.dead_units.toLocaleString("en")],
      size("saved for backward", row.saved_bytes),
      size("a cut after it sends", row.cut_bytes),
    ]),
    distribution(key[0] === "v" ? "Values" : "Activation", "activation", row.activation),
    distribution("Gradient", "gradient", row.gradient),
    section("Parameters", weights.map((weight) => [link(weight, nameOf(weight)), shapeText(rowOf(weight).shape)])),
    section("Settings", Object.entries(row.settings ?? {}).map(([name, value]) => [name, JSON.stringify(value)])),
  ];
}

// A bar for each layer in the order of execution, on a log scale. One that is not finite is red.
function profile(measure, kind) {
  const [read, isSpoiled] = [MEASURES[measure], SPOILED[measure]];
  const layers = data.modules.filter((row) => row.is_layer && (read(row) > 0 || isSpoiled(row)));
  const sizes = layers.filter((row) => !isSpoiled(row)).map(read).sort((a, b) => a - b);
  const spoiled = layers.length - sizes.length;
  if (layers.length < 2 && !spoiled) return [];
  const [low, high] = [Math.log10(sizes[0]) - 0.5, Math.log10(sizes.at(-1))];
  const bars = layers.map((row) => {
    const [name, click] = [nameOf(`m${row.index}`), () => reveal(`m${row.index}`)];
    if (isSpoiled(row)) return { height: 1, title: `${name}: not finite`, click, class: "spoiled" };
    return { height: (Math.log10(read(row)) - low) / (high - low), title: `${name}: ${numberText(read(row))}`, click };
  });
  const scale = sizes.length ? `${numberText(sizes[0])} to ${numberText(sizes.at(-1))}, log scale` : "";
  return [
    html("h3", {}, `${measure} by layer`),
    ...chart(`profile ${kind}`, bars, ["first", scale, "last"]),
    spoiled > 0 && html("p", { class: "alarm" }, `Red: ${spoiled} of ${layers.length} layers, not finite`),
  ];
}

function cutRows(cuts) {
  const most = largest(cuts, (cut) => cut.bytes) || 1;
  return cuts.map((cut) => [
    link(`m${cut.module}`, `after ${cut.after}`),
    html("div", { class: "amount", style: `--share: ${(100 * cut.bytes) / most}%` }, sizeText(cut.bytes)),
  ]);
}

function overview() {
  const findings = data.findings.map((each) => html("p", {}, link(keysOf(each)[0], each.text, styleOf(each))));
  const outermost = data.cuts.filter((cut, at) => {
    const next = data.cuts[at + 1];
    return !next || data.modules[cut.module].parent !== next.module || next.bytes !== cut.bytes;
  });
  const inputs = data.values.filter((row) => row.name && ["input", "activation"].includes(row.role));
  const shown = outermost.filter((cut) => document.getElementById(`m${cut.module}`));
  return [
    html("h2", {}, "Overview"),
    html("p", { class: "faint" }, "Select a box for details, or + to look inside."),
    data.notes.map((note) => html("p", {}, note)),
    findings.length ? [html("h3", {}, "Findings"), ...findings.slice(0, MOST_ROWS)] : [],
    section("Inputs", inputs.map((row) => [link(`v${row.index}`, row.name), `${shapeText(row.shape)} ${row.dtype ?? ""}`])),
    profile("Activation std", "activation"),
    profile("Gradient norm", "gradient"),
    section("What a cut would send", cutRows(shown)),
  ];
}

function showDetails() {
  fill(document.getElementById("details"), {}, state.selected === null ? overview() : itemDetails(state.selected));
}
