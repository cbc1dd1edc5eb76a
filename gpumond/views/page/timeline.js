"use strict";
// A run's two charts on one time axis, which counts seconds from the start of the run.

const READINGS = { utilization: { axis: "y", unit: "%" }, power: { axis: "y2", unit: " W" } };
const PIXELS_PER_POINT = 3;
const PIXELS_PER_CHARACTER = 7;
const PLOT_HEIGHT = 340;
const LABEL_HEIGHT = 17;
const MARGIN = { t: 8, r: 22, b: 30, l: 48 };
const TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 168, 720, 2160, 8760, 87600].map((hours) => hours * 3600),
);

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
// Plotly interprets HTML tags in its text, and users choose the names of phases and nodes.
const escapeTags = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

function element(tag, ...children) {
  const result = document.createElement(tag);
  result.append(...children);
  return result;
}

function mean(values) {
  const known = values.filter(Number.isFinite);
  return known.length ? known.reduce((a, b) => a + b) / known.length : null;
}

class Timeline {
  constructor(section) {
    this.section = section;
    this.run = JSON.parse(this.part("chart-data").textContent);
    this.plot = this.part("plot");
    this.view = [0, this.run.length];
    this.cursor = null; // the time that is pointed at
    const { lines } = this.run;
    const longest = Math.max(...lines.map((line) => (line.mean ? 0 : line.label.length)));
    this.part("legend").style.setProperty("--entry", `min(${longest + 16}ch, 100%)`);
    this.part("legend").append(...lines.map((line) => this.legendEntry(line)));
    this.draw();
  }

  part(name) { return document.getElementById(name + this.section.dataset.suffix); }
  get span() { return this.view[1] - this.view[0]; }
  get width() { return this.plot.clientWidth - MARGIN.l - MARGIN.r; }
  pixels(seconds) { return (seconds / this.span) * this.width; }
  // How far along the axis a position in the window lies, from 0 to 1.
  along(x) { return (x - this.plot.getBoundingClientRect().left - MARGIN.l) / this.width; }
  timeAt(x) { return this.view[0] + this.along(x) * this.span; }

  // These two agree with clock.py, which gives the findings their times.
  elapsed(seconds) {
    const whole = Math.max(0, Math.round(seconds));
    const two = (number) => String(Math.floor(number)).padStart(2, "0");
    const [days, hours] = [Math.floor(whole / 86400), Math.floor(whole / 3600)];
    if (this.run.length < 3600) return `${Math.floor(whole / 60)}:${two(whole % 60)}`;
    if (this.run.length < 2 * 86400) return `${hours}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
    return `${days}d ${two(hours % 24)}:${two((whole / 60) % 60)}`;
  }

  wall(seconds) {
    const { zero, zone } = this.run.clock.findLast(({ since }) => since <= seconds);
    return zone && `${new Date((zero + Math.round(seconds)) * 1000).toISOString().slice(0, 19).replace("T", " ")} ${zone}`;
  }

  // Shows `length` seconds, with `time` at `along` of the axis if the run's ends allow it.
  zoom(length, time = this.view[0] + this.span / 2, along = 0.5) {
    length = Math.min(this.run.length, Math.max(length, 8 * this.run.step));
    const start = clamp(time - along * length, 0, this.run.length - length);
    this.view = [start, start + length];
    this.draw();
  }

  show(from, to) { this.zoom(to - from, from, 0); }
  pan(share) { this.zoom(this.span, this.view[0] + share * this.span, 0); }

  // The points in view, averaged so that a GPU that flickers between 0 and 100 stays a readable line.
  average() {
    const { first, step, lines } = this.run;
    const from = Math.max(0, Math.floor((this.view[0] - first) / step));
    const to = Math.min(lines[0].power.length, Math.ceil((this.view[1] - first) / step) + 1);
    const group = Math.max(1, Math.ceil(((to - from) * PIXELS_PER_POINT) / (this.plot.clientWidth || 900)));
    const starts = [];
    for (let start = from - (from % group); start < to; start += group) starts.push(start); // steady in a pan
    this.pointSeconds = group * step;
    this.times = starts.map((start) => first + (start + (group - 1) / 2) * step);
    this.values = lines.map((line) =>
      Object.keys(READINGS).map((reading) => starts.map((start) => mean(line[reading].slice(start, start + group)))),
    );
  }

  lineColour(line, n) {
    const colours = colour("lines").split(/\s+/);
    const means = this.run.lines.slice(0, n).filter((each) => each.mean).length;
    return line.suspect ? colour("suspect") : colours[(line.mean ? means : n) % colours.length];
  }

  // Every finding is shaded, and every other phase. Each kind has a row of labels above the charts.
  bands() {
    const kinds = [[this.run.findings, "finding", "warning", 1], [this.run.phases, "phase", "muted", 2]];
    const [shapes, annotations, pixel] = [[], [], 1 / this.pixels(1)];
    kinds.filter(([list]) => list.length).forEach(([list, tint, ink, every], row) => {
      const [low, high] = [row, row + 0.94].map((rows) => 1 + (rows * LABEL_HEIGHT) / PLOT_HEIGHT);
      let [path, labelEnd] = ["", 0]; // one path, so that overlapping bands get no darker
      list.forEach((band, n) => {
        const [left, right] = [Math.max(band.start, this.view[0]), Math.min(band.end, this.view[1])];
        if (right <= left) return;
        if (n % every === 0) path += `M${left},0H${right}V1H${left}Z`;
        path += `M${left},${low}H${Math.max(left, right - pixel)}V${high}H${left}Z`;
        const x = Math.max(left, labelEnd);
        const end = x + (band.label.length * PIXELS_PER_CHARACTER + 10) * pixel;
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

  draw() {
    const { run, view, plot } = this;
    this.average();
    const colours = run.lines.map((line, n) => this.lineColour(line, n));
    const data = run.lines.flatMap((line, n) =>
      Object.values(READINGS).map(({ axis }, chart) => ({
        x: this.times, y: this.values[n][chart], yaxis: axis, mode: "lines", visible: line.drawn,
        line: { color: colours[n], width: line.suspect ? 2 : 1.25 },
      })),
    );
    const { shapes, annotations } = this.bands();
    Object.entries(READINGS).forEach(([reading, { axis }]) => {
      if (run.lines.some((line) => line[reading].some(Number.isFinite))) return;
      annotations.push({ text: `No readings of ${reading}`, showarrow: false, x: 0.5, xref: "paper", y: 0.5, yref: `${axis} domain` });
    });
    const margin = { ...MARGIN, t: MARGIN.t + shapes.length * LABEL_HEIGHT, autoexpand: false };
    const tickPixels = this.elapsed(run.length).length * PIXELS_PER_CHARACTER + 30;
    const step = TICKS.find((seconds) => this.pixels(seconds) >= tickPixels) ?? TICKS.at(-1);
    const tickvals = [];
    for (let time = Math.ceil(view[0] / step) * step; time <= view[1]; time += step) tickvals.push(time);
    const grid = { gridcolor: colour("rule"), zerolinecolor: colour("rule") };
    const yAxis = (text, domain, top) => ({
      ...grid, domain, range: [0, 1.04 * top], fixedrange: true, title: { text, font: { size: 12 } },
    });
    const peakPower = Math.max(...this.values.map(([, power]) => Math.max(...power)));
    const layout = {
      shapes, annotations, margin, width: plot.clientWidth, height: PLOT_HEIGHT + margin.t + margin.b,
      font: { family: "system-ui, sans-serif", size: 12, color: colour("muted") },
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: false,
      xaxis: { ...grid, anchor: "y2", range: [...view], tickvals, ticktext: tickvals.map((time) => this.elapsed(time)) },
      yaxis: yAxis("Utilization, %", [0.53, 1], 100),
      yaxis2: yAxis("Power, W", [0, 0.47], Math.max(run.powerLimit, peakPower) || 100),
    };
    Plotly.react(plot, data, layout, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
    // With a view box, the style sheet can scale the charts for printing.
    for (const svg of plot.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${layout.width} ${layout.height}`);
    [...this.part("legend").children].forEach((button, n) => {
      button.ariaPressed = run.lines[n].drawn;
      button.firstChild.style.color = colours[n];
    });
    this.part("range").textContent = `Showing ${this.elapsed(view[0])} to ${this.elapsed(view[1])}.`;
    const [atStart, atEnd] = [view[0] <= 0, view[1] >= run.length - 1e-6];
    const useless = { earlier: atStart, later: atEnd, reset: atStart && atEnd, "zoom-out": atStart && atEnd };
    for (const [name, disabled] of Object.entries(useless)) {
      if (disabled && document.activeElement === this.part(name)) plot.focus({ preventScroll: true });
      this.part(name).disabled = disabled;
    }
    this.point(this.cursor);
  }

  // Gives the values at a time, with that time. Without one, it gives the means of the time in view.
  point(time) {
    const { times, view, pointSeconds } = this;
    this.cursor = time !== null && time >= view[0] && time <= view[1] ? time : null;
    const index = this.cursor === null ? null : clamp(Math.round((time - times[0]) / pointSeconds), 0, times.length - 1);
    this.part("legend").querySelectorAll("span").forEach((span, n) => {
      const values = Object.values(READINGS).map(({ unit }, chart) => {
        const value = index === null ? mean(this.values[n][chart]) : this.values[n][chart][index];
        return Number.isFinite(value) ? Math.round(value) + unit : "–";
      });
      span.textContent = values.join(" · ");
    });
    this.part("cursor").hidden = index === null;
    if (index === null) return this.part("moment").replaceChildren("Means of the time in view:");
    this.part("cursor").style.left = `${MARGIN.l + this.pixels(time - view[0])}px`;
    const [wall, phase] = [this.wall(time), this.run.phases.find(({ start, end }) => start <= time && time <= end)];
    this.part("moment").replaceChildren(
      "At ", element("b", this.elapsed(time)), ...(wall ? [", ", element("time", wall)] : []),
      pointSeconds > 1 ? `, means of ${Math.round(pointSeconds)}\u00a0s` : "", phase ? `, in phase ${phase.label}:` : ":",
    );
  }

  legendEntry(line) {
    const button = element("button", element("i"), element("b", line.label), element("span"));
    button.firstChild.className = "dot";
    button.classList.toggle("mean", line.mean);
    button.title = line.label;
    button.onclick = () => {
      line.drawn = !line.drawn;
      this.draw();
    };
    return button;
  }
}
