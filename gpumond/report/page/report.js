"use strict";
// Two charts on one time axis, which counts seconds from the start of the run.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const run = JSON.parse(byId("chart-data").textContent);
const plot = byId("plot");
const READINGS = { utilization: { axis: "y", unit: "%" }, power: { axis: "y2", unit: " W" } };
const PIXELS_PER_POINT = 3;
const PIXELS_PER_CHARACTER = 7;
const PLOT_HEIGHT = 340;
const LABEL_HEIGHT = 17;
const TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 168, 720, 2160, 8760, 87600].map((hours) => hours * 3600),
);
const hidden = new Set();
let view = [0, run.length];

// Plotly interprets HTML tags in its text, and users choose the names of phases and nodes.
const escapeTags = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const pixels = (seconds) => (seconds / (view[1] - view[0])) * (plot.clientWidth - 70);

function mean(values) {
  const known = values.filter(Number.isFinite);
  return known.length ? known.reduce((a, b) => a + b) / known.length : null;
}

function clock(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const [days, hours] = [Math.floor(whole / 86400), Math.floor(whole / 3600)];
  if (run.length < 3600) return `${Math.floor(whole / 60)}:${two(whole % 60)}`;
  if (run.length < 2 * 86400) return `${hours}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
  return `${days}d ${two(hours % 24)}:${two((whole / 60) % 60)}`;
}

function lineColour(line, n) {
  const colours = colour("lines").split(/\s+/);
  return line.suspect ? colour("suspect") : colours[n % colours.length];
}

// The points in view, averaged so that a GPU that flickers between 0 and 100 stays a readable line.
function series() {
  const from = Math.max(0, Math.floor((view[0] - run.first) / run.step));
  const to = Math.min(run.lines[0].power.length, Math.ceil((view[1] - run.first) / run.step) + 1);
  const group = Math.max(1, Math.ceil(((to - from) * PIXELS_PER_POINT) / (plot.clientWidth || 900)));
  const starts = Array.from({ length: Math.ceil((to - from) / group) }, (_, n) => from + n * group);
  const x = starts.map((start) => run.first + (start + (group - 1) / 2) * run.step);
  return run.lines.flatMap((line, n) =>
    Object.entries(READINGS).map(([reading, { axis }]) => ({
      x, y: starts.map((start) => mean(line[reading].slice(start, start + group))), yaxis: axis,
      mode: "lines", hoverinfo: "none", visible: !hidden.has(n),
      line: { color: lineColour(line, n), width: line.suspect ? 2 : 1.25 },
    })),
  );
}

// Every finding is shaded, and every other phase. Each kind has a row of labels above the charts.
function bands() {
  const kinds = [[run.findings, "finding", "warning", 1], [run.phases, "phase", "muted", 2]];
  const [shapes, annotations] = [[], []];
  kinds.filter(([list]) => list.length).forEach(([list, tint, ink, every], row) => {
    const [low, high] = [row, row + 0.94].map((rows) => 1 + (rows * LABEL_HEIGHT) / PLOT_HEIGHT);
    let [path, labelEnd] = ["", 0]; // one path, so that overlapping bands get no darker
    list.forEach((band, n) => {
      const [left, right] = [Math.max(band.start, view[0]), Math.min(band.end, view[1])];
      if (right <= left) return;
      if (n % every === 0) path += `M${left},0H${right}V1H${left}Z`;
      path += `M${left},${low}H${Math.max(left, right - 1 / pixels(1))}V${high}H${left}Z`;
      const x = Math.max(left, labelEnd);
      const end = x + (band.label.length * PIXELS_PER_CHARACTER + 10) / pixels(1);
      if (end > right) return;
      labelEnd = end;
      annotations.push({
        text: escapeTags(band.label), font: { color: colour(ink) }, showarrow: false,
        x, xanchor: "left", xshift: 3, y: (low + high) / 2, yref: "paper", yanchor: "middle",
      });
    });
    shapes.push({ type: "path", path, yref: "paper", fillcolor: colour(tint), fillrule: "nonzero", line: { width: 0 }, layer: "below" });
  });
  return { shapes, annotations };
}

function draw() {
  const data = series();
  const { shapes, annotations } = bands();
  const margin = { t: 8 + shapes.length * LABEL_HEIGHT, r: 22, b: 30, l: 48 };
  const step = TICKS.find((seconds) => pixels(seconds) >= 90) ?? TICKS.at(-1);
  const tickvals = [];
  for (let time = Math.ceil(view[0] / step) * step; time <= view[1]; time += step) tickvals.push(time);
  const grid = { gridcolor: colour("rule"), zerolinecolor: colour("rule") };
  const yAxis = (text, domain, top) => ({
    ...grid, domain, range: [0, 1.04 * top], fixedrange: true, title: { text, font: { size: 12 } },
  });
  const peakPower = Math.max(...data.filter((each) => each.yaxis === "y2").map((each) => Math.max(...each.y)));
  const layout = {
    shapes, annotations, margin, width: plot.clientWidth, height: PLOT_HEIGHT + margin.t + margin.b,
    font: { family: "system-ui, sans-serif", size: 12, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: "x",
    xaxis: {
      ...grid, anchor: "y2", range: [...view], tickvals, ticktext: tickvals.map(clock),
      showspikes: true, spikemode: "across", spikethickness: -2, spikecolor: colour("muted"),
    },
    yaxis: yAxis("Utilization, %", [0.53, 1], 100),
    yaxis2: yAxis("Power, W", [0, 0.47], Math.max(run.powerLimit, peakPower, 1)),
  };
  Plotly.react(plot, data, layout, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
  byId("legend").querySelectorAll("button").forEach((button, n) => {
    button.ariaPressed = !hidden.has(n);
    button.firstChild.style.background = lineColour(run.lines[n], n);
  });
  byId("range").textContent = `Showing ${clock(view[0])} to ${clock(view[1])}.`;
  byId("reset").disabled = byId("zoom-out").disabled = view[1] - view[0] === run.length;
  showValues();
}

function zoom(from, to, factor = 1) {
  const length = Math.min(run.length, Math.max((to - from) * factor, 8 * run.step));
  const start = Math.min(Math.max(0, (from + to - length) / 2), run.length - length);
  view = [start, start + length];
  draw();
}

// The values under the pointer, or else the means of the time in view.
function showValues(index) {
  byId("legend").querySelectorAll("span").forEach((span, n) => {
    const values = Object.values(READINGS).map(({ unit }, chart) => {
      const { y } = plot.data[2 * n + chart];
      const value = index === undefined ? mean(y) : y[index];
      return Number.isFinite(value) ? Math.round(value) + unit : "–";
    });
    span.textContent = values.join(" · ");
  });
}

function legendEntry(line, n) {
  const [button, dot, label, values] = ["button", "i", "b", "span"].map((tag) => document.createElement(tag));
  dot.className = "dot";
  label.textContent = button.title = line.label;
  button.append(dot, label, values);
  button.onclick = () => {
    if (!hidden.delete(n)) hidden.add(n);
    draw();
  };
  return button;
}

async function main() {
  const gzipped = Uint8Array.from(atob(byId("plotly").textContent), (byte) => byte.charCodeAt(0));
  const script = document.createElement("script");
  script.text = await new Response(new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(script);

  const longest = Math.max(...run.lines.map((line) => line.label.length));
  byId("legend").style.setProperty("--entry", `min(${longest + 16}ch, 100%)`);
  byId("legend").append(...run.lines.map(legendEntry));
  draw();
  byId("zoom-in").onclick = () => zoom(...view, 0.5);
  byId("zoom-out").onclick = () => zoom(...view, 2);
  byId("reset").onclick = () => zoom(0, run.length);
  plot.on("plotly_doubleclick", () => zoom(0, run.length));
  plot.on("plotly_relayout", () => zoom(...plot.layout.xaxis.range));
  plot.on("plotly_hover", (event) => showValues(event.points[0].pointIndex));
  plot.on("plotly_unhover", () => showValues());
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

main();
