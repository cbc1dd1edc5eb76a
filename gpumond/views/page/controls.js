// What a mouse, fingers, keys and buttons do to a timeline.

const PAN_SHARE = 0.25;
const TAP_PIXELS = 8; // a finger that moves less has tapped

function useMouse(timeline) {
  const { plot } = timeline;
  plot.on("plotly_doubleclick", () => timeline.zoom(Infinity));
  plot.on("plotly_relayout", () => timeline.show(...plot.layout.xaxis.range));
  const unlessTouch = (handler) => (event) => event.pointerType === "touch" || handler(event);
  plot.onpointermove = unlessTouch((event) => timeline.point(timeline.timeAt(event.clientX)));
  plot.onpointerleave = unlessTouch(() => timeline.point(null));
  plot.onpointerdown = unlessTouch(() => plot.focus({ preventScroll: true }));
}

// The time that was between the fingers when they came down stays between them. The style sheet
// leaves swipes up and down to the browser, which then cancels the pointer.
function useTouch(timeline) {
  const { plot } = timeline;
  const fingers = new Map();
  let grip;
  const middle = () => mean([...fingers.values()].map(({ x }) => x));
  const spread = () => {
    const [a, b] = fingers.values();
    return b ? Math.max(Math.hypot(a.x - b.x, a.y - b.y), TAP_PIXELS) : 1;
  };
  const takeHold = (moved) => {
    grip = fingers.size ? { moved, x: middle(), time: timeline.timeAt(middle()), reach: timeline.span * spread() } : null;
  };
  const on = (name, handler) => plot.addEventListener(name, (event) => event.pointerType === "touch" && handler(event));
  on("pointerdown", ({ pointerId, x, y }) => {
    fingers.set(pointerId, { x, y });
    plot.setPointerCapture(pointerId); // what the finger touched may be drawn anew
    takeHold(fingers.size > 1);
  });
  on("pointermove", ({ pointerId, x, y }) => {
    if (!fingers.has(pointerId)) return;
    fingers.set(pointerId, { x, y });
    grip.moved ||= Math.abs(middle() - grip.x) > TAP_PIXELS;
    if (!grip.moved) return;
    const nothingToPan = fingers.size === 1 && timeline.span >= timeline.run.length;
    if (nothingToPan) timeline.point(timeline.timeAt(x));
    else timeline.zoom(grip.reach / spread(), grip.time, timeline.along(middle()));
  });
  for (const name of ["pointerup", "pointercancel"]) {
    on(name, ({ pointerId, x }) => {
      if (!fingers.delete(pointerId)) return;
      if (name === "pointerup" && !grip.moved) timeline.point(timeline.timeAt(x));
      takeHold(true);
    });
  }
  // Plotly would take every touch for a drag, and the page could not be scrolled.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  plot.addEventListener("touchmove", (event) => fingers.size > 1 && event.cancelable && event.preventDefault(), { passive: false });
}

function useKeysAndButtons(timeline) {
  const { section } = timeline;
  const scale = (factor) => {
    const { cursor, view, span } = timeline;
    if (cursor === null) timeline.zoom(span * factor);
    else timeline.zoom(span * factor, cursor, (cursor - view[0]) / span);
  };
  const step = (direction) => {
    const from = timeline.cursor ?? timeline.view[0] + timeline.span / 2;
    const time = clamp(from + direction * timeline.pointSeconds, 0, timeline.run.length);
    if (time < timeline.view[0] || time > timeline.view[1]) timeline.pan(direction * PAN_SHARE);
    timeline.point(time);
  };
  const actions = [
    ["zoom-in", ["+", "="], () => scale(0.5)],
    ["zoom-out", ["-", "_"], () => scale(2)],
    ["earlier", ["ArrowLeft"], (event) => (event.shiftKey ? step(-1) : timeline.pan(-PAN_SHARE))],
    ["later", ["ArrowRight"], (event) => (event.shiftKey ? step(1) : timeline.pan(PAN_SHARE))],
    ["reset", ["0", "Home"], () => timeline.zoom(Infinity)],
  ];
  for (const [button, , action] of actions) timeline.part(button).onclick = action;
  section.onkeydown = (event) => {
    const [, , action] = actions.find(([, keys]) => keys.includes(event.key)) ?? [];
    if (event.key === "Escape") timeline.point(null);
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return; // those are the browser's
    event.preventDefault();
    action(event);
  };
  for (const button of section.parentElement.querySelectorAll("[data-from]")) {
    button.onclick = () => {
      const [from, to] = [Math.max(0, button.dataset.from), Number(button.dataset.to)];
      timeline.zoom(1.5 * (to - from), (from + to) / 2);
      section.scrollIntoView();
      timeline.plot.focus({ preventScroll: true });
      timeline.point(from);
    };
  }
}
