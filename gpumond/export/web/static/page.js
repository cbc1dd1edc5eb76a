// Polls /api/v1/status, and draws the header, the notices and the jobs around the cards.

import { remember } from "./chart.js";
import { element, figure, keyed, update, withCode } from "./dom.js";
import { allFindings, conclusions } from "./findings.js";
import { blame, gpuCard, health } from "./gpu.js";
import {
  ABSENT, age, clock, energy, gibibytes, gpuWord, joined, known, past, percent, shares, span, watts,
} from "./words.js";

const POLL_MS = 2000;
// Built from the origin, because fetch refuses a URL that carries a password.
const STATUS_URL = new URL("api/v1/status", location.origin + location.pathname);

const byId = (id) => document.getElementById(id);
const notice = (key, tone, ...text) => keyed(key, element("p", `notice ${tone}`, ...text));

function hostMemory(job) {
  const { host_memory_peak_bytes: peak, host_memory_limit_bytes: limit } = job;
  const least = job.host_memory_source === "processes" ? "≥ " : "";
  return known(peak) && `${least}${gibibytes(peak)}${limit ? ` of ${gibibytes(limit)}` : ""} GiB`;
}

// Beside the job's id, where a phone shows it without scrolling.
function suspectChip(job, gpus, findings) {
  const own = findings.filter((finding) => !job.end && (finding.job_id ?? job.job_id) === job.job_id);
  const suspects = gpus.filter((gpu) => job.gpus.includes(gpu.index) && blame(gpu, gpus, own));
  if (!suspects.length) return null;
  const text = `suspect ${gpuWord(suspects.length)} ${suspects.map((gpu) => gpu.index).join(", ")}`;
  return element("span", `chip ${blame(suspects[0], gpus, own).severity}`, text);
}

function jobRow(job, now, anyBusy, chip) {
  const split = shares(job);
  if (!anyBusy) delete split.busy;
  const cells = [
    joined(job.job_id, job.end ? `ended ${age(job.end, now)} ago` : job.suspended && "suspended"),
    job.user, job.account, job.gpus.join(", "), span(job.allocated_seconds),
    ...Object.values(split).map(percent), energy(job.energy_joules),
    known(job.cpu_seconds) && span(job.cpu_seconds), hostMemory(job),
  ];
  const row = element("tr", "", ...cells.map((text) => element("td", "", text || ABSENT)));
  if (chip) row.firstChild.append(" ", chip);
  return keyed(job.job_id, row);
}

function notices(status, now, answers) {
  const { source, paused_until: paused, nvml, reload_problem: refusal } = status;
  const demo = source === "demo"
    && notice("demo", "info", "Simulated data: this node is a demo, and reads no GPU.");
  if (!answers) {
    const text = `gpumond does not answer. What you see is old, from ${past(status.time, now)}.`;
    return [notice("old", "critical pinned", text), demo];
  }
  return [
    paused && notice("pause", "warning pinned", ...withCode(
      `Paused until ${clock(paused, now)} (in ${age(paused, now)}). \`gpumond resume\` ends it sooner.`)),
    !paused && !nvml.up
      && notice("driver", "critical pinned", `No readings: ${nvml.problem ?? "waiting for the driver"}`),
    refusal && notice("reload", "warning", `The last reload was refused: ${refusal}`),
    demo,
  ];
}

function totals(gpus, findings) {
  const sick = gpus.map((gpu) => health(gpu, gpus, findings)).filter(Boolean);
  const count = (name) => {
    const tones = sick.filter((one) => one.name === name).map((one) => one.tone).sort();
    const label = `${name} ${gpuWord(tones.length)}`;
    return tones.length && figure(label, `${tones.length}`, `${name} count ${tones[0]}`);
  };
  const powers = gpus.map((gpu) => gpu.readings.power_watts).filter(known);
  return [
    count("lost"), count("faulty"),
    ...Object.entries(shares(...gpus.map((gpu) => gpu.recent)))
      .filter(([state, share]) => state !== "busy" || known(share))
      .map(([state, share]) => figure(state, percent(share))),
    figure("power", powers.length ? watts(powers.reduce((a, b) => a + b)) : ABSENT),
  ];
}

function show(status, now, answers) {
  const { gpus, jobs, nvml } = status;
  const findings = allFindings(status);
  const axis = remember(status);
  const models = [...new Set(gpus.map((gpu) => gpu.model).filter(Boolean))].join(", ");
  const mark = answers ? findings.length : "old";
  const live = axis.moving && answers;
  const isBusy = (split) => known(shares(split).busy);
  const anyBusy = jobs.some(isBusy);

  document.title = `${mark ? `(${mark}) ` : ""}${status.node} · gpumond`;
  document.querySelector("main").hidden = false;
  byId("jobs-section").hidden = !jobs.length;
  byId("busy-column").hidden = !anyBusy;
  byId("busy-note").hidden = !anyBusy && !gpus.some((gpu) => isBusy(gpu.recent));
  byId("step-note").hidden = !gpus.some((gpu) => known(gpu.readings.step_seconds));
  byId("held").hidden = !update({
    node: [status.node],
    about: [joined(models, nvml.driver_version && `driver ${nvml.driver_version}`)],
    window: [live ? `last ${span(axis.seconds)}` : `${span(axis.seconds)} up to ${clock(axis.end, now)}`],
    updated: [joined(`version ${status.version}`, `updated ${past(status.time, now)}`)],
    notices: notices(status, now, answers),
    totals: totals(gpus, findings),
    gpus: gpus.map((gpu) => gpuCard(gpu, status, findings, now)),
    jobs: jobs.map((job) => jobRow(job, now, anyBusy, suspectChip(job, gpus, findings))),
    findings: conclusions(status, now),
  });
  const account = document.getElementById("account");
  const title = status.scheduler === "kubernetes" ? "Namespace" : "Account";
  if (account.textContent !== title) account.textContent = title;
}

async function fetchStatus() {
  try {
    const response = await fetch(STATUS_URL, { signal: AbortSignal.timeout(5000) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

let latest = null;
let arrived = 0; // by this computer's clock, which may be set differently from the node's

async function poll() {
  const status = await fetchStatus();
  // A forgotten tab must not keep a compute node busy, so a hidden one waits for its next frame.
  setTimeout(() => requestAnimationFrame(poll), POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (status && status.time !== latest?.time) arrived = Date.now();
  latest = status ?? latest;
  if (latest) show(latest, latest.time + (Date.now() - arrived) / 1000, Boolean(status));
  else update({ notices: [notice("old", "critical", "gpumond does not answer.")] });
}

poll();
