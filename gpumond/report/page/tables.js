"use strict";
// Phones hide scroll bars, so a table that is wider than its card says so, and fades where it goes on.

for (const frame of document.querySelectorAll(".sideways")) {
  const [hint, area] = frame.children;
  const update = () => {
    const beyond = area.scrollWidth - area.clientWidth;
    hint.hidden = beyond < 1;
    area.classList.toggle("goes-on", beyond - area.scrollLeft >= 1);
  };
  area.addEventListener("scroll", update);
  new ResizeObserver(update).observe(area);
  update();
}
