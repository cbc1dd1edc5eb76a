// Builds elements, and updates the page in place, so that selection, focus and scrolling survive.
// Names come from users, so they only ever become text nodes.

export function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter(Boolean));
  return node;
}

// An element stays the same one from update to update by its key, or else by its first class.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

export const figure = (name, value, classes = "") =>
  element("div", classes, element("dd", "", value), element("dt", "", name));

export const withCode = (text) =>
  text.split("`").map((part, place) => (place % 2 ? element("code", "", part) : part));

// Takes the new children by their parents' ids. Says whether selected numbers were left as they were.
export function update(parts) {
  held = false;
  for (const [id, children] of Object.entries(parts)) {
    patchChildren(document.getElementById(id), element("div", "", ...children));
  }
  return held;
}

let held = false;

const identity = (node) => node.dataset?.key ?? `${node.nodeName}.${node.classList?.[0]}`;

function selected(node) {
  const selection = getSelection();
  const range = selection.rangeCount ? selection.getRangeAt(0) : null;
  return range && !range.collapsed && range.intersectsNode(node) ? range : null;
}

function patchChildren(parent, model) {
  const unused = [...parent.childNodes];
  const wanted = [...model.childNodes].map((fresh) => {
    const place = unused.findIndex((old) => identity(old) === identity(fresh));
    return place < 0 ? fresh : patch(unused.splice(place, 1)[0], fresh);
  });
  for (const old of unused) old.remove();
  // A node that moves loses its selection, so the others move around it.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || (node.parentNode === parent && selected(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Text) return patchText(old, fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the content policy forbids the attribute
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
  return old;
}

// What turns one text into the other, word by word, as {start, from, to}.
function edits(...texts) {
  const [old, fresh] = texts.map((text) => text.match(/\d+(?:[.:]\d+)*|\p{L}+|./gsu) ?? []);
  let start = 0;
  if (old.length !== fresh.length) { // all between a common head and tail counts as one word
    while (old.length && old[0] === fresh[0]) start += (fresh.shift(), old.shift()).length;
    while (old.length && old.at(-1) === fresh.at(-1)) fresh.pop(), old.pop();
    return [{ start, from: old.join(""), to: fresh.join("") }];
  }
  return old
    .map((from, place) => ({ start: (start += from.length) - from.length, from, to: fresh[place] }))
    .filter(({ from, to }) => from !== to);
}

// Selected numbers hold still, so that they can be copied. A change of words is news, and gets through.
function patchText(node, text) {
  const changes = edits(node.data, text);
  const range = selected(node);
  const first = range?.startContainer === node ? range.startOffset : 0;
  const last = range?.endContainer === node ? range.endOffset : node.length;
  const touched = ({ start, from }) => range && start < last && start + from.length > first;
  const numeric = ({ from, to }) => [from, to].every((word) => /^[\d.:]+$/.test(word));
  if (changes.some(touched) && changes.every(numeric)) held = true;
  else for (const change of changes.reverse()) replace(node, change);
  return node;
}

// Inserts before it deletes: replaceData would stretch a selection that starts just after the word.
function replace(node, { start, from, to }) {
  node.insertData(start, to);
  node.deleteData(start + to.length, from.length);
}
