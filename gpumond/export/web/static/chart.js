// The readings since the page was opened, and their charts.

import { known } from "./words.js";

const SHORTEST_SECONDS = 20;
const LONGEST_SECONDS = 300;

const histories = new Map(); // by GPU: {time, interval, utilization, power, limit}, oldest first
let axis = null;

export const keyOf = (gpu) => gpu.uuid ?? gpu.index;

// Returns the time axis, which stands still while no GPU is read, as in a pause.
export function remember({ gpus, time }) {
  const moving = !axis || gpus.some((gpu) => gpu.up);
  const end = moving ? time : axis.end;
  for (const gpu of gpus) {
    const points = (histories.get(keyOf(gpu)) ?? []).filter((p) => end - p.time <= LONGEST_SECONDS);
    const last = points.at(-1);
    if (gpu.up && gpu.read_at - (last?.time ?? 0) > 0.05) {
      const { utilization_ratio: utilization, power_watts: power } = gpu.readings;
      const limit = gpu.readings.power_limit_watts || last?.limit;
      points.push({ time: gpu.read_at, interval: gpu.interval_seconds, utilization, power, limit });
    } else if (!gpu.up && last) last.beforeGap = true;
    histories.set(keyOf(gpu), points);
  }
  const ages = gpus.map((gpu) => end - (histories.get(keyOf(gpu))[0]?.time ?? end));
  axis = { end, seconds: Math.max(SHORTEST_SECONDS, ...ages), moving };
  return axis;
}

// Unbroken runs of readings: a gap stays a gap.
function runs(points, name) {
  const found = [];
  let last = null;
  for (const point of points) {
    if (known(point[name])) {
      if (!last || point.time - last.time > Math.max(3 * last.interval, 10)) found.push([]);
      found.at(-1).push(point);
    }
    last = known(point[name]) && !point.beforeGap ? point : null;
  }
  return found;
}

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function chart(gpu) {
  const points = histories.get(keyOf(gpu));
  const peak = Math.max(1, ...points.map((point) => point.power ?? 0));
  const paths = [drawing("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" })];
  for (const [name, top] of [["power", (point) => point.limit ?? peak], ["utilization", () => 1]]) {
    const x = (point) => 100 - (100 * (axis.end - point.time)) / axis.seconds;
    const place = (point) => `${x(point)} ${100 - 100 * Math.min(1, point[name] / top(point))}`;
    const path = (part, d) => paths.push(drawing("path", { class: `${name} ${part}`, d }));
    for (const run of runs(points, name)) {
      const line = `M${run.map(place).join("L")}h0`;
      if (name === "power") path("area", `${line}V100H${x(run[0])}Z`);
      path("line", line);
      if (gpu.up && run.at(-1) === points.at(-1)) path("now", `M${place(run.at(-1))}h0`);
    }
  }
  const label = `Recent utilization and power of GPU ${gpu.index}`;
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  const tone = gpu.up ? "chart" : "chart old";
  return drawing("svg", { ...frame, class: tone, role: "img", "aria-label": label }, ...paths);
}
