"use strict";
// Draws a speedscope profile as a flame graph, with callers above what they call.

function drawFlame(section) {
  const HELP = "Width is time. Point at a frame for its line, click it to zoom in, and click one above it to zoom out.";
  const NARROWEST = 0.002; // of the width; a narrower frame shows after zooming in
  const { shared, profiles: [{ samples, weights }] } = JSON.parse(section.querySelector("script").text);
  const [area, status] = section.querySelectorAll(".frames, [role=status]");
  const root = { seconds: 0, children: new Map() };
  samples.forEach((stack, n) => {
    let node = root;
    root.seconds += weights[n];
    for (const number of stack) {
      if (!node.children.has(number)) node.children.set(number, { ...shared.frames[number], parent: node, seconds: 0, children: new Map() });
      node = node.children.get(number);
      node.seconds += weights[n];
    }
  });

  function draw(zoomed) {
    area.replaceChildren();
    let rows = 0;
    const add = (node, depth, left, width) => {
      const button = area.appendChild(document.createElement("button"));
      const label = (file) => (node.file ? `${node.name}, ${file}:${node.line}` : (node.name ?? "all"));
      button.textContent = label(node.file?.split("/").at(-1));
      button.title = `${((100 * node.seconds) / root.seconds).toFixed(1)}% ${label(node.file)}`;
      button.classList.toggle("library", !node.file || /^<frozen|-packages\/|\/lib(64)?\/python/.test(node.file));
      button.style.cssText = `left: ${100 * left}%; width: ${100 * width}%; --depth: ${depth}`;
      button.onpointerenter = button.onfocus = () => (status.textContent = button.title);
      button.onclick = () => draw(node).focus({ preventScroll: true });
      rows = Math.max(rows, depth + 1);
      return button;
    };
    const addBelow = (node, depth, left) => {
      for (const child of [...node.children.values()].sort((a, b) => b.seconds - a.seconds)) {
        const width = child.seconds / zoomed.seconds;
        if (width < NARROWEST) break;
        add(child, depth, left, width);
        addBelow(child, depth + 1, left);
        left += width;
      }
    };
    const path = [];
    for (let node = zoomed; node; node = node.parent) path.unshift(node);
    const buttons = path.map((node, depth) => add(node, depth, 0, 1));
    addBelow(zoomed, path.length, 0);
    area.style.setProperty("--rows", rows);
    return buttons.at(-1);
  }

  area.onpointerleave = () => (status.textContent = HELP);
  status.textContent = HELP;
  draw(root);
}

document.querySelectorAll(".flame").forEach(drawFlame);
