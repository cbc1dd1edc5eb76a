"use strict";
// Two charts on one time axis, which counts seconds from the start of the run.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const run = JSON.parse(byId("chart-data").textContent);
const FONT = "12px system-ui, sans-serif";
const PIXELS_A_POINT = 3;
const LABEL_ROW = 17;
const TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 168, 720, 2160, 8760, 87600].map((hours) => hours * 3600),
);
const hidden = new Set();
let view = [0, run.length];
let charts = [];

function clock(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const [days, hours] = [Math.floor(whole / 86400), Math.floor(whole / 3600)];
  if (run.length < 3600) return `${Math.floor(whole / 60)}:${two(whole % 60)}`;
  if (run.length < 2 * 86400) return `${hours}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
  return `${days}d ${two(hours % 24)}:${two((whole / 60) % 60)}`;
}

// The points in view, averaged so that a GPU that flickers between 0 and 100 is a line, not a smear.
function visible(reading) {
  const from = Math.max(0, Math.floor((view[0] - run.first) / run.step));
  const to = Math.min(run.lines[0][reading].length, Math.ceil((view[1] - run.first) / run.step) + 1);
  const group = Math.max(1, Math.ceil(((to - from) * PIXELS_A_POINT) / (byId("power").clientWidth || 900)));
  const starts = Array.from({ length: Math.ceil((to - from) / group) }, (_, n) => from + n * group);
  const mean = (values, start) => {
    const known = values.slice(start, start + group).filter((value) => value !== null);
    return known.length ? known.reduce((a, b) => a + b) / known.length : null;
  };
  return [
    starts.map((start) => run.first + (start + (group - 1) / 2) * run.step),
    ...run.lines.map((line) => starts.map((start) => mean(line[reading], start))),
  ];
}

function zoom(from, to) {
  const length = Math.min(run.length, Math.max(to - from, 8 * run.step));
  const start = Math.min(Math.max(0, (from + to - length) / 2), run.length - length);
  view = [start, start + length];
  for (const chart of charts) chart.setData(visible(chart.reading));
  byId("range").textContent = `Showing ${clock(view[0])} to ${clock(view[1])}.`;
  byId("reset").disabled = byId("zoom-out").disabled = length === run.length;
  showValues(null);
}

// Phases take turns at a tint, findings have their own, and each kind has a row of labels on top.
function shade(chart, labelled) {
  const { ctx, bbox } = chart;
  const ratio = uPlot.pxRatio;
  const x = (time) => chart.valToPos(Math.min(Math.max(time, view[0]), view[1]), "x", true);
  const kinds = [
    [run.findings, colour("finding"), colour("warning"), 1],
    [run.phases, colour("phase"), colour("muted"), 2],
  ].filter(([bands]) => bands.length);
  ctx.save();
  ctx.font = FONT.replace("12", 12 * ratio);
  ctx.textAlign = "left";
  ctx.textBaseline = "middle";
  kinds.forEach(([bands, tint, ink, turns], row) => {
    const top = bbox.top - (row + 1) * LABEL_ROW * ratio;
    const tinted = new Path2D(); // one path, so that bands which overlap get no darker
    let free = 0;
    bands.forEach((band, n) => {
      const [left, width] = [x(band.start), x(band.end) - x(band.start)];
      if (n % turns === 0) tinted.rect(left, bbox.top, width, bbox.height);
      if (!labelled || width <= 0) return;
      tinted.rect(left, top, Math.max(width - ratio, ratio), (LABEL_ROW - 1) * ratio);
      const [at, needed] = [Math.max(left, free), ctx.measureText(band.label).width + 10 * ratio];
      if (at + needed > left + width) return;
      ctx.fillStyle = ink;
      ctx.fillText(band.label, at + 5 * ratio, top + (LABEL_ROW / 2) * ratio);
      free = at + needed;
    });
    ctx.fillStyle = tint;
    ctx.fill(tinted);
  });
  ctx.restore();
}

function lineColour(line, n) {
  const colours = colour("lines").split(/\s+/);
  return line.suspect ? colour("suspect") : colours[n % colours.length];
}

function showValues(index) {
  const [utilization, power] = charts;
  byId("legend").querySelectorAll("span").forEach((span, n) => {
    const values = [[utilization, "%"], [power, " W"]].map(([chart, unit]) => {
      const known = (index === null ? chart.data[n + 1] : [chart.data[n + 1][index]]).filter(Number.isFinite);
      return known.length ? Math.round(known.reduce((a, b) => a + b) / known.length) + unit : "–";
    });
    span.textContent = values.join(" · ");
  });
}

function drawChart(reading, top, labelled) {
  const axis = { font: FONT, stroke: colour("muted"), ticks: { show: false }, grid: { stroke: colour("rule"), width: 1 } };
  const rows = labelled ? [run.phases, run.findings].filter((bands) => bands.length).length : 0;
  const options = {
    width: byId(reading).clientWidth,
    height: 180 + rows * LABEL_ROW,
    padding: [8 + rows * LABEL_ROW, 22, 0, 0],
    legend: { show: false },
    cursor: { y: false, sync: { key: "run" }, drag: { setScale: false }, points: { size: 6 } },
    scales: { x: { time: false, range: () => view }, y: { range: (_, low, high) => [0, 1.04 * Math.max(top, high ?? 0, 1)] } },
    axes: [
      { ...axis, size: 30, space: 90, incrs: TICKS, values: (_, ticks) => ticks.map(clock) },
      { ...axis, size: 44, space: 26 },
    ],
    series: [{}].concat(
      run.lines.map((line, n) => ({
        stroke: lineColour(line, n), width: line.suspect ? 2 : 1.25, show: !hidden.has(n), points: { show: false },
      })),
    ),
    hooks: {
      drawClear: [(chart) => shade(chart, labelled)],
      setCursor: [(chart) => charts.length === 2 && showValues(chart.cursor.idx ?? null)],
      setSelect: [
        (chart) => {
          const { left, width } = chart.select;
          const range = [chart.posToVal(left, "x"), chart.posToVal(left + width, "x")];
          for (const each of charts) each.setSelect({ left: 0, width: 0 }, false);
          if (width > 4) zoom(...range);
        },
      ],
    },
  };
  const chart = new uPlot(options, visible(reading), byId(reading));
  chart.over.addEventListener("dblclick", () => zoom(0, run.length));
  return Object.assign(chart, { reading });
}

function legendEntry(line, n) {
  const [button, dot, label, values] = ["button", "i", "b", "span"].map((tag) => document.createElement(tag));
  dot.className = "dot";
  dot.style.background = lineColour(line, n);
  label.textContent = button.title = line.label;
  button.append(dot, label, values);
  button.ariaPressed = !hidden.has(n);
  button.onclick = () => {
    if (!hidden.delete(n)) hidden.add(n);
    button.ariaPressed = !hidden.has(n);
    for (const chart of charts) chart.setSeries(n + 1, { show: !hidden.has(n) });
  };
  return button;
}

function draw() {
  for (const chart of charts.splice(0)) chart.destroy();
  const longest = Math.max(...run.lines.map((line) => line.label.length));
  byId("legend").style.setProperty("--entry", `min(${longest + 16}ch, 100%)`);
  byId("legend").replaceChildren(...run.lines.map(legendEntry));
  charts = [drawChart("utilization", 100, true), drawChart("power", run.powerLimit, false)];
  zoom(...view);
}

function scale(factor) {
  const [middle, half] = [(view[0] + view[1]) / 2, ((view[1] - view[0]) / 2) * factor];
  zoom(middle - half, middle + half);
}

byId("zoom-in").onclick = () => scale(0.5);
byId("zoom-out").onclick = () => scale(2);
byId("reset").onclick = () => zoom(0, run.length);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
