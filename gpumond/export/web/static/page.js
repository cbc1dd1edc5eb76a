// Draws /api/v1/status. Names come from users, so they only ever become text nodes.

const POLL_MS = 2000;
const HISTORY_SECONDS = 300;
const ABSENT = "–";
const STATES = ["working", "waiting", "idle", "unknown"];
// Built from the origin, because fetch refuses a URL that carries a password.
const STATUS_URL = new URL("api/v1/status", location.origin + location.pathname);

const histories = new Map(); // by GPU: {time, interval, utilization, power}, oldest first

const byId = (id) => document.getElementById(id);
const known = (value) => typeof value === "number";
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const percent = (ratio) => (known(ratio) ? `${Math.round(ratio * 100)}%` : ABSENT);
const watts = (value) => (known(value) ? `${Math.round(value)} W` : ABSENT);
const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString();
const gpuNames = (indexes) => `GPU${indexes.length > 1 ? "s" : ""} ${indexes.join(", ")}`;
const keyOf = (gpu) => gpu.uuid ?? gpu.index;

function span(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  return seconds >= 120 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds)} s`;
}

function energy(joules) {
  if (!known(joules)) return ABSENT;
  return joules >= 3.6e6 ? `${(joules / 3.6e6).toFixed(2)} kWh` : `${(joules / 3600).toFixed(1)} Wh`;
}

// Of a time split. What was not observed is unknown, and the other three are then absent.
function shares(...splits) {
  const sum = (state) => splits.reduce((total, split) => total + split[`${state}_seconds`], 0);
  const whole = STATES.map(sum).reduce((a, b) => a + b);
  const measured = (state) => whole && splits.some((split) => known(split[`${state}_seconds`]));
  return STATES.map((state) => [state, measured(state) ? sum(state) / whole : null]);
}

function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter(Boolean));
  return node;
}

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const figure = (name, value, classes = "") =>
  element("div", classes, element("dd", "", value), element("dt", "", name));

const withCode = (text) =>
  text.split("`").map((part, place) => (place % 2 ? element("code", "", part) : part));

// Leaves alone what has not changed, so that a reader's selection survives.
function fill(id, nodes) {
  const parent = byId(id);
  nodes.forEach((node, place) => {
    const old = parent.children[place];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastChild.remove();
}

function remember(gpu, now) {
  const points = (histories.get(keyOf(gpu)) ?? []).filter((p) => now - p.time <= HISTORY_SECONDS);
  if (gpu.up && gpu.read_at - (points.at(-1)?.time ?? 0) > 0.05) {
    const { utilization_ratio: utilization, power_watts: power } = gpu.readings;
    points.push({ time: gpu.read_at, interval: gpu.interval_seconds, utilization, power });
  }
  histories.set(keyOf(gpu), points);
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
    last = known(point[name]) ? point : null;
  }
  return found;
}

function chart(gpu, now, seconds) {
  const points = histories.get(keyOf(gpu));
  const limit = gpu.readings.power_limit_watts || Math.max(1, ...points.map((p) => p.power ?? 0));
  const paths = [drawing("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" })];
  for (const [name, top] of [["power", limit], ["utilization", 1]]) {
    const x = (point) => 100 - (100 * (now - point.time)) / seconds;
    const place = (point) => `${x(point)} ${100 - 100 * Math.min(1, point[name] / top)}`;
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
  return drawing("svg", { ...frame, role: "img", "aria-label": label }, ...paths);
}

function holders(ids, jobs) {
  const userOf = (id) => jobs.find((job) => job.job_id === id)?.user;
  return ids.map((id) => joined(`job ${id}`, userOf(id))).join(", ");
}

function splitBar(split) {
  const parts = shares(split).filter(([, share]) => share >= 0.005);
  const bar = element("div", "bar", ...parts.map(([state, share]) => {
    const part = element("span", state);
    part.style.flexGrow = share.toFixed(2);
    return part;
  }));
  const words = joined(...parts.map(([state, share]) => `${percent(share)} ${state}`));
  return element("div", "split", bar, element("p", "quiet", words));
}

// Of the findings' processes, a line for each that is on this GPU.
function ranks(gpu, findings) {
  const lines = new Map();
  for (const { pid, rank, cause, gpu: index } of findings.flatMap((finding) => finding.processes)) {
    if (index === gpu.index && (cause || !lines.has(pid))) {
      lines.set(pid, joined(known(rank) && `rank ${rank}`, `pid ${pid}`, cause?.replaceAll("_", " ")));
    }
  }
  return [...lines.values()].map((line) => element("p", "quiet", line));
}

function gpuCard(gpu, status, seconds) {
  const values = gpu.readings;
  const suspect = status.findings.some((finding) => finding.suspects.includes(gpu.index));
  const [used, total] = [values.memory_used_bytes, values.memory_total_bytes];
  const limit = values.power_limit_watts;
  const title = element("div", "title",
    element("h3", "", `GPU ${gpu.index}`),
    suspect && element("span", "chip critical", "suspect"),
    element("span", `chip ${gpu.fault ? "critical" : gpu.state}`, gpu.fault ?? gpu.state));
  title.title = joined(gpu.model, gpu.uuid, gpu.pci_bus_id);
  return element("article", `card gpu${suspect ? " suspect" : ""}`,
    title,
    element("p", "", holders(gpu.job_ids, status.jobs) || (gpu.free ? "free" : "no known job")),
    element("dl", "",
      figure("utilization", percent(values.utilization_ratio), "utilization"),
      figure(known(limit) ? `of ${watts(limit)}` : "power", watts(values.power_watts), "power")),
    chart(gpu, status.time, seconds),
    splitBar(gpu.recent),
    element("p", "quiet", joined(
      known(used) && known(total) && `${gibibytes(used)} of ${gibibytes(total)} GiB`,
      known(values.temperature_celsius) && `${Math.round(values.temperature_celsius)} °C`,
      !gpu.up && (gpu.read_at ? `last read at ${clock(gpu.read_at)}` : "not read"))),
    ...ranks(gpu, status.findings),
    ...gpu.mig.map((part) => element("p", "quiet",
      joined(`MIG ${part.profile ?? part.gpu_instance}`, holders(part.job_ids, status.jobs)))));
}

function symptom(finding, status) {
  const { severity, suspects } = finding;
  return [
    element("div", "title",
      element("span", `chip ${severity}`, severity),
      element("h3", "", joined(finding.kind, suspects.length && `suspect ${gpuNames(suspects)}`)),
      element("span", "quiet", joined(
        finding.job_id && holders([finding.job_id], status.jobs), `since ${clock(finding.start)}`))),
    element("p", "", finding.evidence),
  ];
}

// One card for the findings that blame the same GPUs. The daemon lists the gravest first.
function findingCards(status) {
  const groups = new Map();
  for (const finding of status.findings) {
    const { suspects, gpus } = finding;
    const key = suspects.join() || (gpus.length === 1 ? gpus.join() : finding);
    groups.set(key, [...(groups.get(key) ?? []), finding]);
  }
  return [...groups.values()].map((group) => element("article", `card finding ${group[0].severity}`,
    ...group.flatMap((finding) => symptom(finding, status)),
    element("p", "quiet", element("b", "", "Next: "), ...withCode(group[0].advice))));
}

// Green is only for a node that was judged in full and found well.
function conclusions(status) {
  const cards = findingCards(status);
  if (status.unchecked.length) {
    cards.push(element("article", "card finding unknown",
      element("h3", "", "Could not judge"),
      ...status.unchecked.map((text) => element("p", "", ...withCode(text)))));
  }
  if (cards.length) return cards;
  const [tone, text] = status.gpus.length ? ["fine", "No findings."] : ["unknown", "No GPUs."];
  return [element("p", `card finding ${tone}`, text)];
}

function hostMemory(job) {
  const { host_memory_peak_bytes: peak, host_memory_limit_bytes: limit } = job;
  const least = job.host_memory_source === "processes" ? "≥ " : "";
  return known(peak) && `${least}${gibibytes(peak)}${limit ? ` of ${gibibytes(limit)}` : ""} GiB`;
}

function jobRow(job) {
  const cells = [
    joined(job.job_id, job.end ? "ended" : job.suspended && "suspended"),
    job.user, job.account, job.gpus.join(", "), span(job.allocated_seconds),
    ...shares(job).map(([, share]) => percent(share)), energy(job.energy_joules),
    known(job.cpu_seconds) && span(job.cpu_seconds), hostMemory(job),
  ];
  return element("tr", "", ...cells.map((text) => element("td", "", text || ABSENT)));
}

function notices({ source, paused_until: paused, nvml, reload_problem: refusal }) {
  return [
    source === "demo" && ["info", "Simulated data: this node is a demo, and reads no GPU."],
    paused && ["warning", `Paused until ${clock(paused)}. "gpumond resume" ends it sooner.`],
    refusal && ["warning", `The last reload was refused: ${refusal}`],
    !paused && !nvml.up && ["critical", `No readings: ${nvml.problem ?? "waiting for the driver"}`],
  ].filter(Boolean).map(([tone, text]) => element("p", `notice ${tone}`, text));
}

function totals(gpus) {
  const powers = gpus.map((gpu) => gpu.readings.power_watts).filter(known);
  return [
    ...shares(...gpus.map((gpu) => gpu.recent)).map(([state, share]) => figure(state, percent(share))),
    figure("power", powers.length ? watts(powers.reduce((a, b) => a + b)) : ABSENT),
  ];
}

function show(status) {
  const { gpus, findings, jobs, nvml, time } = status;
  for (const gpu of gpus) remember(gpu, time);
  const ages = gpus.map((gpu) => time - (histories.get(keyOf(gpu))[0]?.time ?? time));
  const seconds = Math.max(20, ...ages);
  const models = [...new Set(gpus.map((gpu) => gpu.model).filter(Boolean))].join(", ");

  document.title = `${findings.length ? `(${findings.length}) ` : ""}${status.node} · gpumond`;
  document.querySelector("main").hidden = false;
  byId("node").textContent = status.node;
  byId("about").textContent = joined(models, nvml.driver_version && `driver ${nvml.driver_version}`);
  byId("window").textContent = `last ${span(seconds)}`;
  byId("updated").textContent = joined(`version ${status.version}`, `updated ${clock(time)}`);
  byId("jobs-section").hidden = !jobs.length;
  fill("notices", notices(status));
  fill("totals", totals(gpus));
  fill("gpus", gpus.map((gpu) => gpuCard(gpu, status, seconds)));
  fill("jobs", jobs.map(jobRow));
  fill("findings", conclusions(status));
}

async function fetchStatus() {
  try {
    const response = await fetch(STATUS_URL, { signal: AbortSignal.timeout(5000) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const status = await fetchStatus();
  // A forgotten tab must not keep a compute node busy, so a hidden one waits for its next frame.
  setTimeout(() => requestAnimationFrame(poll), POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (status) show(status);
  else fill("notices", [element("p", "notice critical", "gpumond does not answer. What you see is old.")]);
}

poll();
