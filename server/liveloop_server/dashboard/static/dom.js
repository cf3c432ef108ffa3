// Views describe elements, and `render` changes only what differs. Strings become text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const ELEMENT = Symbol("made by h"); // which no JSON from the server can hold
const descriptions = new WeakMap();

/** `selector` is a tag with any classes, such as "p.note". A `key` keeps an element as its list changes. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, ...rest } = attributes ?? {};
  rest.class = [...classes, rest.class].filter(Boolean).join(" ") || null;
  return { [ELEMENT]: true, tag, key, attributes: rest, children };
}

export function render(parent, ...children) {
  const wanted = children.flat(Infinity).map(describe).filter(Boolean);
  const spare = Map.groupBy(parent.childNodes, (node) => identity(descriptions.get(node)));
  const nodes = wanted.map((own) => spare.get(identity(own))?.shift() ?? create(parent, own));
  // Removing first means that what stays is not moved, which would take its focus or stop its video.
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, at) => {
    update(node, wanted[at]);
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

export function holdsSelection(element) {
  const selection = getSelection();
  return (
    selection.rangeCount > 0 && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(element)
  );
}

export function heading(title, ...aside) {
  return h("div.title", null, h("h2", null, title), h("div.aside", null, aside));
}

export function pill(text, tone) {
  return h("span.pill", { class: tone }, text);
}

export function meter(share, tone) {
  const width = `${100 * Math.min(1, Math.max(0, share || 0))}%`;
  return h("div.meter", { "aria-hidden": "true" }, h("div", { class: tone, style: { width } }));
}

/** A list that scrolls within its card, by the keyboard too. */
export function scroller(label, ...children) {
  return h("div.scroller", { tabindex: 0, role: "group", "aria-label": label }, children);
}

function describe(child) {
  if (child === null || child === undefined || child === false || child === "") return null;
  if (child[ELEMENT]) return child;
  return { tag: "#text", text: typeof child === "object" ? JSON.stringify(child) : String(child) };
}

function identity(own) {
  return `${own?.tag} ${own?.key ?? own?.attributes?.class?.split(" ")[0]}`;
}

function create(parent, { tag }) {
  if (tag === "#text") return document.createTextNode("");
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, own) {
  const before = descriptions.get(node)?.attributes ?? {};
  descriptions.set(node, own);
  if (own.tag === "#text") {
    if (node.data !== own.text) node.data = own.text;
    return;
  }
  for (const name of Object.keys({ ...before, ...own.attributes })) {
    if (own.attributes[name] !== before[name]) assign(node, name, own.attributes[name]);
  }
  if (!own.tag.includes("-")) render(node, own.children); // a custom element fills itself
}

function assign(node, name, value) {
  if (name.startsWith("on") || name === "selected" || name === "checked") node[name] = value;
  else if (name === "value" && node.matches("input, textarea")) fill(node, String(value ?? ""));
  else if (name === "style")
    Object.assign(node.style, value); // the page's policy forbids the attribute
  else if (value === null || value === undefined || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

/** Only a changed description comes here, so what is typed outlasts a poll. */
function fill(field, text) {
  if (field.value !== text) field.value = text; // a half-typed number or date reads as "", and must not be wiped
}
