// A GPU's card.

import { chart, keyOf } from "./chart.js";
import { element, figure, keyed } from "./dom.js";
import { isOfHardware, keyOfFinding } from "./findings.js";
import { LEAST, gibibytes, holders, joined, known, past, percent, shares, step, watts } from "./words.js";

const HOST_CAUSES = {
  storage: "is blocked on storage",
  lock: "waits for a lock",
  network: "waits for the network",
  short_of_cpu: "is short of CPU",
  busy_loader: "waits for its data loader",
  slow_thread: "waits for another of its threads",
  main_ended: "cannot exit, though its main thread has ended",
  own_code: "is held up in its own code",
  other_collective: "is in another collective",
  stopped: "is stopped",
  gone: "has exited",
};
const HELD_UP = ["power_util_mismatch", "straggler", "hang"];
const ACTIVITIES = {
  graphics_activity_ratio: "busy",
  sm_activity_ratio: "SM",
  tensor_activity_ratio: "tensor",
  dram_activity_ratio: "DRAM",
};

const line = (key, classes, ...children) => keyed(key, element("p", classes, ...children));

// A GPU that is gone may have left its index to another.
function concerning(gpu, gpus, findings) {
  const alone = gpus.every((other) => other === gpu || other.index !== gpu.index);
  return findings.filter((finding) =>
    (alone ? finding.suspects.includes(gpu.index) : finding.suspect_uuids.includes(gpu.uuid)));
}

// {name: "lost" or "faulty", tone}, or null.
export function health(gpu, gpus, findings) {
  const faults = concerning(gpu, gpus, findings).filter((f) => isOfHardware(f) && f.severity !== "info");
  const lost = gpu.fault === "lost" || faults.some((finding) => finding.cause === "lost");
  const unreadable = gpu.fault && gpu.fault !== "denied";
  if (!unreadable && !faults.length) return null;
  return { name: lost ? "lost" : "faulty", tone: unreadable ? "critical" : faults[0].severity };
}

// The finding for which others wait for this GPU, if there is one.
export const blame = (gpu, gpus, findings) =>
  concerning(gpu, gpus, findings).find((finding) => !isOfHardware(finding) && finding.severity !== "info");

function xidLine(xid, now) {
  const tone = xid.needs_reset ? "critical" : xid.is_fault ? "warning" : "info";
  const note = xid.needs_reset ? " Needs a reset." : xid.is_fault ? "" : " Not counted as a fault.";
  const often = xid.count > 1 ? `${xid.count} times, last ` : "";
  return line(`xid ${xid.code}`, `problem xid ${tone}`,
    element("b", "", `XID ${xid.code}`), `: ${xid.meaning}.${note} `,
    element("span", "quiet", often + past(xid.last_at, now)));
}

function problems(gpu, own, now) {
  const isXid = ({ evidence }) => gpu.recent_xids.some(({ code }) => evidence.includes(`XID ${code}`));
  const brief = ({ kind, evidence }) => (HELD_UP.includes(kind) ? "Its peers wait for it." : evidence);
  return [
    ...own.filter((finding) => !isXid(finding)).map((finding) =>
      line(keyOfFinding(finding), `problem ${finding.severity}`, brief(finding),
        finding.beforePause && element("span", "quiet", " Seen before the pause."))),
    gpu.fault === "denied" && line("denied", "problem warning", "gpumond has no permission to read it."),
    ...gpu.recent_xids.map((xid) => xidLine(xid, now)),
  ];
}

function splitBar(split) {
  const parts = Object.entries(shares(split)).filter(([, share]) => share >= LEAST);
  const bar = element("div", "bar", ...parts.map(([state, share]) => {
    const part = element("span", state);
    part.style.flexGrow = share.toFixed(2);
    return part;
  }));
  const words = joined(...parts.map(([state, share]) => `${percent(share)} ${state}`));
  return element("div", "split", bar, element("p", "quiet", words));
}

function pace({ step_seconds: seconds, flops_ratio: flops }) {
  const text = joined(known(seconds) && `step ${step(seconds)}`, known(flops) && `${percent(flops)} FLOP utilization`);
  return text && line("pace", "pace", text);
}

// Of the findings' processes, a line for each that is on this GPU.
function ranks(gpu, findings) {
  const lines = new Map();
  for (const { pid, rank, cause, gpu: index } of findings.flatMap((finding) => finding.processes)) {
    if (index === gpu.index && (cause || !lines.has(pid))) {
      const name = known(rank) ? `rank ${rank} (pid ${pid})` : `pid ${pid}`;
      const text = cause ? `${name} ${HOST_CAUSES[cause] ?? cause}` : name;
      lines.set(pid, line(`pid ${pid}`, cause ? "rank" : "rank quiet", text));
    }
  }
  return [...lines.values()];
}

const memory = ({ memory_used_bytes: used, memory_total_bytes: total }) =>
  known(used) && `${gibibytes(used)}${known(total) ? ` of ${gibibytes(total)}` : ""} GiB`;

function instance(part, gpu, jobs) {
  const { gpu_instance: id, readings } = part;
  const divided = gpu.mig.some((other) => other !== part && other.gpu_instance === id);
  const activities = Object.entries(ACTIVITIES)
    .filter(([name]) => known(readings[name]))
    .map(([name, word]) => `${percent(readings[name])}\u00a0${word}`);
  const node = keyed(part.uuid, element("div", "mig",
    element("p", "", element("b", "", `MIG ${id}`),
      ` ${joined(divided && `compute ${part.compute_instance}`, part.profile, holders(part.job_ids, jobs))}`),
    element("p", "quiet", joined(memory(readings), ...activities) || "no readings")));
  node.title = part.uuid;
  return node;
}

export function gpuCard(gpu, status, findings, now) {
  const values = gpu.readings;
  const own = concerning(gpu, status.gpus, findings);
  const sick = health(gpu, status.gpus, findings);
  const suspect = blame(gpu, status.gpus, findings);
  const tone = [sick?.tone, suspect?.severity].filter(Boolean).sort()[0]; // critical first
  const limit = values.power_limit_watts;
  const state = gpu.state === "working" && gpu.recent.unsplit_seconds ? "busy" : gpu.state;
  const chip = (key, tone, text) => keyed(key, element("span", `chip ${tone}`, text));
  const title = element("div", "title",
    element("h3", "", `GPU ${gpu.index}`),
    sick && chip("health", sick.tone, sick.name),
    suspect && chip("suspect", suspect.severity, "suspect"),
    (gpu.up || !sick) && chip("state", state, status.paused_until ? "paused" : state));
  title.title = joined(gpu.model, gpu.uuid, gpu.pci_bus_id, gpu.serial && `serial ${gpu.serial}`);
  const classes = ["card gpu", tone && `marked ${tone}`, suspect && "suspect"];
  return keyed(keyOf(gpu), element("article", classes.filter(Boolean).join(" "),
    title,
    element("p", "", holders(gpu.job_ids, status.jobs) || (gpu.free ? "free" : "no known job")),
    element("dl", "",
      figure("utilization", percent(values.utilization_ratio), "utilization"),
      figure(known(limit) ? `of ${watts(limit)}` : "power", watts(values.power_watts), "power")),
    chart(gpu),
    splitBar(gpu.recent),
    pace(values),
    element("p", "quiet", joined(
      memory(values),
      known(values.temperature_celsius) && `${Math.round(values.temperature_celsius)} °C`,
      !gpu.up && (gpu.read_at ? `last read ${past(gpu.read_at, now)}` : "not read"))),
    ...problems(gpu, own, now),
    ...ranks(gpu, findings),
    ...gpu.mig.map((part) => instance(part, gpu, status.jobs))));
}
