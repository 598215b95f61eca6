// The data, and the making of elements. Names only ever enter the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const state = { open: new Set(), selected: null, colour: "Class", zoom: 1 };

// Sets an element's attributes and listeners, and replaces its children.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.replaceChildren();
  for (const child of children.flat(2).filter(Boolean)) element.append(child);
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  const namespace = document.getElementById("graph").namespaceURI;
  return fill(document.createElementNS(namespace, tag), attributes, children);
}

// A key is m, o or v, for a module call, an op or a value, and then its index.
function rowOf(key) {
  return { m: data.modules, o: data.ops, v: data.values }[key[0]][Number(key.slice(1))];
}

// The keys of the calls around an item, the innermost first.
function callsAround(key) {
  const keys = [];
  let index = rowOf(key)[key[0] === "m" ? "parent" : "module"] ?? null;
  for (; index !== null; index = data.modules[index].parent) keys.push(`m${index}`);
  return keys;
}

function nameOf(key) {
  const row = rowOf(key);
  if (key[0] === "v") return row.name ?? (row.producer === null ? row.role : "output");
  return key[0] === "o" || row.path ? row.name + (row.inferred ? "?" : "") : `(model)${row.name}`;
}

function isMinor(key) {
  return key[0] === "o" && data.minor.includes(rowOf(key).name);
}

// A list may be too long to spread into the arguments of Math.max.
const largest = (items, read) => items.reduce((most, item) => Math.max(most, read(item)), 0);

function shapeText(shape) {
  if (!shape) return "?";
  return shape.length ? shape.join("\u00d7") : "scalar";
}

function sizeText(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

function numberText(number) {
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e5)) return number.toExponential(2);
  return String(Number(number.toPrecision(3)));
}
