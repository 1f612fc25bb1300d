// Draws the boxes that _page.py describes. Text from the model only ever becomes text nodes.
"use strict";

const $ = (id) => document.getElementById(id);
const { boxes, layouts, timed } = JSON.parse($("data").textContent);
const root = boxes[0];
const viewport = $("viewport");
const [TITLE, PADDING, LINE, TIME_WIDTH, MOST_LINKS] = [26, 14, 16, 40, 100];
let [zoom, chosen, matches, marked] = [1, root, [], new Set()];

for (const [id, box] of boxes.entries()) Object.assign(box, { id, readers: [] });
for (const box of boxes) {
  box.children = box.children?.map((id) => Object.assign(boxes[id], { parent: box }));
  box.inputs = box.inputs?.map((id) => boxes[id]);
  box.inputs?.forEach((input) => input.readers.push(box));
}
const ancestors = (box) => (box.parent ? [box.parent, ...ancestors(box.parent)] : []);

// Geometry

// A map of one axis that never shrinks a distance, and gives each span [from, to, length] at least
// its length. Boxes that Graphviz kept apart therefore stay apart.
function stretch(spans) {
  const cuts = [...new Set(spans.flatMap(([from, to]) => [from, to]))].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, i) => {
    const over = spans.filter(([from, to]) => from <= cuts[i] && end <= to);
    const scale = Math.max(1, ...over.map(([from, to, length]) => length / (to - from)));
    return [cuts[i], end, scale - 1];
  });
  return (x) =>
    pieces.reduce((sum, [from, to, more]) => sum + more * Math.max(0, Math.min(x, to) - from), x);
}

// Points along a Bézier spline. Stretching its control points instead would lead it through boxes.
function flatten(controls) {
  const points = [controls[0]];
  for (let first = 0; first + 3 < controls.length; first += 3) {
    for (let step = 1; step <= 8; step++) {
      const [t, s] = [step / 8, 1 - step / 8];
      const weights = [s * s * s, 3 * s * s * t, 3 * s * t * t, t * t * t];
      const blend = (axis) => weights.reduce((sum, w, i) => sum + w * controls[first + i][axis], 0);
      points.push([blend(0), blend(1)]);
    }
  }
  return points;
}

// Gives each child of an open group its frame, and the group its arrows and the size inside it.
function arrange(group) {
  const layout = layouts[group.layout];
  const [across, down] = [[], []];
  const sizes = group.children.map((child, i) => {
    const [x, y, width, height] = layout.boxes[i];
    if (!child.open) return [width, height];
    arrange(child);
    const inner = Math.max(width + TIME_WIDTH, child.width);
    const size = [inner + 2 * PADDING, child.height + TITLE + 2 * PADDING];
    across.push([x, x + width, size[0]]);
    // All the height goes in at the middle of the row, so that arrows keep their bends outside it.
    down.push([y + height / 2 - 1, y + height / 2 + 1, size[1] - height + 2]);
    return size;
  });
  const [mapX, mapY] = [stretch(across), stretch(down)];
  group.children.forEach((child, i) => {
    const [[x, y, w, h], [width, height]] = [layout.boxes[i], sizes[i]];
    const left = child.open ? (mapX(x) + mapX(x + w) - width) / 2 : mapX(x + w / 2) - w / 2;
    child.frame = { x: left, y: (mapY(y) + mapY(y + h) - height) / 2, width, height };
  });
  group.arrows = layout.arrows.map(({ tail, head, points }) => {
    const [from, to] = [group.children[tail].frame, group.children[head].frame];
    const path = flatten(points).map(([x, y]) => [mapX(x), mapY(y)]);
    const within = (frame, x) => Math.min(Math.max(x, frame.x + 8), frame.x + frame.width - 8);
    const start = [within(from, path[0][0]), from.y + from.height];
    const end = [within(to, path.at(-1)[0]), to.y];
    if (path.at(-1)[1] > end[1] - 4) path.pop();
    return `M${[start, ...path, end].join(" ")}`;
  });
  [group.width, group.height] = [mapX(layout.width), mapY(layout.height)];
}

// Drawing

function shape(parent, tag, attributes, text = "") {
  const element = document.createElementNS($("canvas").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function drawChildren(parent, group) {
  for (const d of group.arrows) shape(parent, "path", { class: "arrow", d });
  const slowest = group.children.reduce((most, child) => Math.max(most, child.seconds ?? 0), 0);
  for (const child of group.children) drawBox(parent, child, slowest);
}

function drawBox(parent, box, slowest) {
  const { x, y, width, height } = box.frame;
  const element = (box.element = shape(parent, "g", {
    class: `box ${box.kind}${box.open ? " open" : ""}`,
    transform: `translate(${x} ${y})`,
    "data-id": box.id,
    role: "button",
    tabindex: 0,
  }));
  shape(element, "rect", { width, height, rx: box.facts ? 5 : 10 });
  if (!box.facts) return shape(element, "text", { x: 10, y: 14, class: "faint" }, box.lines[0]);

  if (box.open) shape(element, "rect", { width, height: TITLE, rx: 5, class: "title" });
  const bar = `M5 ${height - 3}h${((width - 10) * box.seconds) / slowest}`;
  if (!box.open && box.seconds) shape(element, "path", { class: "time", d: bar });
  const mark = box.children ? (box.open ? "▾ " : "▸ ") : "";
  shape(element, "text", { x: 10, y: 17 }, mark + box.lines[0]);
  const time = { x: width - 10, y: box.open ? 17 : 17 + LINE, "text-anchor": "end" };
  if (box.facts.Time) shape(element, "text", { ...time, class: "faint" }, box.facts.Time);
  if (box.children) element.setAttribute("aria-expanded", Boolean(box.open));
  if (box.open) {
    const transform = `translate(${(width - box.width) / 2} ${TITLE + PADDING})`;
    return drawChildren(shape(element, "g", { transform }), box);
  }
  for (const [i, line] of box.lines.entries())
    if (i > 0) shape(element, "text", { x: 10, y: 17 + i * LINE, class: "faint" }, line);
}

function draw() {
  arrange(root);
  $("scene").replaceChildren();
  drawChildren($("scene"), root);
  resize();
  highlight();
}

function resize() {
  $("canvas").setAttribute("width", root.width * zoom);
  $("canvas").setAttribute("height", root.height * zoom);
  $("scene").setAttribute("transform", `scale(${zoom})`);
}

// A folded group is marked for the matches inside it.
function highlight() {
  for (const element of $("scene").querySelectorAll(".box")) {
    const box = boxes[element.dataset.id];
    element.classList.toggle("chosen", box === chosen);
    element.classList.toggle("match", marked.has(box) && !box.open);
  }
}

// Moving about

// Where the middle of a box's top edge is, from the corner of the viewport.
function topOf(box) {
  const rect = (box === root ? $("scene") : box.element.firstChild).getBoundingClientRect();
  const corner = viewport.getBoundingClientRect();
  return [rect.x + rect.width / 2 - corner.x, rect.y - corner.y];
}

function scrollBox(box, [x, y]) {
  const [nowX, nowY] = topOf(box);
  viewport.scrollBy(nowX - x, nowY - y);
}

// Shows the start of the graph, where a wide one may have nothing in the middle.
function home() {
  const isWide = root.width * zoom > viewport.clientWidth;
  scrollBox(isWide ? root.children[0] : root, [viewport.clientWidth / 2, 24]);
}

function zoomTo(wanted, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const [before, old] = [topOf(root), zoom];
  zoom = Math.min(3, Math.max(0.02, wanted));
  resize();
  scrollBox(root, [x + ((before[0] - x) * zoom) / old, y + ((before[1] - y) * zoom) / old]);
}

function toggle(group) {
  const place = topOf(group);
  group.open = !group.open;
  draw();
  scrollBox(group, place);
  group.element.focus({ preventScroll: true });
}

function setAll(open) {
  for (const box of boxes) box.open = open && Boolean(box.children);
  draw();
  home();
}

function reveal(box) {
  for (const group of ancestors(box)) group.open = true;
  zoom = Math.max(zoom, 0.7);
  draw();
  scrollBox(box, [viewport.clientWidth / 2, viewport.clientHeight / 3]);
  choose(box);
}

// The side panel

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function links(title, some, fact) {
  const buttons = some.slice(0, MOST_LINKS).map((box) => {
    const button = html("button", html("span", box.name), html("span", box.facts[fact] ?? ""));
    return Object.assign(button, { className: "link", onclick: () => reveal(box) });
  });
  const rest = some.length > MOST_LINKS ? [html("p", `and ${some.length - MOST_LINKS} more`)] : [];
  return some.length ? [html("h2", title), ...buttons, ...rest] : [];
}

function choose(box) {
  chosen = box;
  const facts = { ...box.facts };
  if (facts.Time && root.seconds)
    facts.Time += ` (${((100 * box.seconds) / root.seconds).toFixed(1)}%)`;
  const rows = Object.entries(facts).flatMap(([name, text]) => [html("dt", name), html("dd", text)]);
  const parts = timed && box.children ? box.children.filter((child) => child.seconds) : [];
  $("details").replaceChildren(
    html("h2", box.name),
    html("dl", ...rows),
    ...links("Inputs", box.inputs, "Shape"),
    ...links("Read by", box.readers, "Shape"),
    ...links("Slowest parts", parts.sort((a, b) => b.seconds - a.seconds).slice(0, 10), "Time"),
  );
  highlight();
}

const SEARCHED = ["Module", "Type", "Node", "Operator", "Shape", "State", "Source", "Code"];

// Every word must occur. A box that is named so comes before one that only mentions it.
function search() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (...texts) => words.every((word) => texts.join("\n").toLowerCase().includes(word));
  const candidates = words.length ? boxes.filter((box) => box.facts && box !== root) : [];
  const found = candidates.filter((box) => has(box.name, ...SEARCHED.map((f) => box.facts[f])));
  matches = [...found.filter((box) => has(box.name)), ...found.filter((box) => !has(box.name))];
  marked = new Set(matches.flatMap((box) => [box, ...ancestors(box)]));
  const title = `${matches.length} ${matches.length === 1 ? "match" : "matches"}`;
  const list = links(title, matches, timed ? "Time" : "Shape");
  $("matches").replaceChildren(...(words.length && !list.length ? [html("h2", title)] : list));
  highlight();
}

// Events

function activate({ target }) {
  const box = boxes[target.closest(".box")?.dataset.id] ?? root;
  if (box.kind === "entry") return reveal(boxes[box.value]);
  const isBackground = box === root || (box.open && target === box.element.firstChild);
  if (box.children && !isBackground) toggle(box);
  choose(box.facts ? box : boxes[box.value]);
}

let dragged = 0;
viewport.onpointerdown = () => (dragged = 0);
viewport.onpointermove = ({ buttons, pointerType, movementX, movementY, target }) => {
  if (buttons !== 1 || pointerType !== "mouse" || target === viewport) return;
  dragged += Math.hypot(movementX, movementY);
  viewport.scrollBy(-movementX, -movementY);
};
viewport.onclick = (event) => dragged < 5 && activate(event);
viewport.onkeydown = (event) => {
  if (event.key === "Enter") activate(event);
};
viewport.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { x, y } = viewport.getBoundingClientRect();
  zoomTo(zoom * Math.exp(-event.deltaY / 300), event.clientX - x, event.clientY - y);
};
$("search").oninput = search;
$("search").onkeydown = ({ key }) => {
  if (key === "Enter" && matches.length)
    reveal(matches[(matches.indexOf(chosen) + 1) % matches.length]);
};
$("fold").onclick = () => setAll(false);
$("unfold").onclick = () => setAll(true);
$("smaller").onclick = () => zoomTo(zoom / 1.3);
$("larger").onclick = () => zoomTo(zoom * 1.3);
$("fit").onclick = () => {
  const { clientWidth, clientHeight } = viewport;
  zoomTo(Math.min(1, (clientWidth - 48) / root.width, (clientHeight - 48) / root.height));
  home();
};

const units = { Parameters: " parameters", Nodes: " nodes", FLOPs: " FLOPs", Time: "" };
const known = Object.keys(units).filter((name) => root.facts[name]);
$("totals").textContent = known.map((name) => root.facts[name] + units[name]).join(" · ");
// A model that only wraps another would open as a single box.
for (let groups = [root]; groups.length === 1; groups = groups[0].children.filter((b) => b.children))
  groups[0].open = true;
draw();
zoomTo(Math.min(1, Math.max(0.7, (viewport.clientWidth - 48) / root.width)));
home();
choose(root);
