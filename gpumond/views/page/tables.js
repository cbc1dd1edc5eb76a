"use strict";
// Phones hide scroll bars, so what scrolls says so in the hint before it, and fades where it goes on.

for (const hint of document.querySelectorAll(".hint")) {
  const area = hint.nextElementSibling;
  const update = () => {
    const [wider, taller] = [area.scrollWidth - area.clientWidth, area.scrollHeight - area.clientHeight];
    const ways = [wider > 1 && "sideways ↔", taller > 1 && "down ↕"].filter(Boolean);
    hint.hidden = !ways.length;
    hint.textContent = `Scroll ${ways.join(" and ")} for more`;
    area.classList.toggle("goes-on", wider - area.scrollLeft > 1);
  };
  area.addEventListener("scroll", update);
  const observer = new ResizeObserver(update);
  for (const each of [area, ...area.children]) observer.observe(each);
  update();
}
