// The findings' cards, and which findings are a GPU's own fault.

import { element, keyed, withCode } from "./dom.js";
import { gpuWord, holders, joined, past } from "./words.js";

const SEVERITIES = ["critical", "warning", "info"];
const HARDWARE_KINDS = ["gpu_fault", "nvlink_degraded", "throttled", "sensor_fault", "network_fault"];

export const isOfHardware = (finding) => HARDWARE_KINDS.includes(finding.kind);
export const keyOfFinding = ({ kind, cause, gpus, job_id: job, port }) => [kind, cause, gpus, job, port].join();

// The gravest first. The daemon has put those of one severity in order.
export function allFindings(status) {
  const earlier = status.faults_before_pause.map((finding) => ({ ...finding, beforePause: true }));
  const rank = (finding) => SEVERITIES.indexOf(finding.severity);
  return [...earlier, ...status.findings].sort((a, b) => rank(a) - rank(b));
}

function symptom(finding, status, now) {
  const { severity, suspects } = finding;
  const role = isOfHardware(finding) || severity === "info" ? "" : "suspect ";
  const named = (gpus) => `${gpuWord(gpus.length)} ${gpus.join(", ")}`;
  const blamed = suspects.length ? role + named(suspects) : finding.kind === "waiting" && named(finding.gpus);
  return keyed(keyOfFinding(finding), element("div", "symptom",
    element("div", "title",
      element("span", `chip ${severity}`, severity),
      element("h3", "", joined(finding.kind, blamed)),
      element("span", "quiet", joined(
        finding.job_id && holders([finding.job_id], status.jobs),
        finding.pods && `pod ${finding.pods.join(", ")}`,
        `since ${past(finding.start, now)}`,
        finding.beforePause && "as it was before the pause"))),
    element("p", "", finding.evidence)));
}

// One card for the findings that blame the same GPUs.
function findingCards(status, now) {
  const groups = new Map();
  for (const finding of allFindings(status)) {
    const { suspects, gpus } = finding;
    const key = suspects.join() || (gpus.length === 1 && finding.kind !== "network_fault" ? gpus.join() : keyOfFinding(finding));
    groups.set(key, [...(groups.get(key) ?? []), finding]);
  }
  return [...groups].map(([key, group]) => keyed(key,
    element("article", `card finding ${group[0].severity}`,
      ...group.map((finding) => symptom(finding, status, now)),
      element("p", "quiet", element("b", "", "Next: "), ...withCode(group[0].advice)))));
}

// Green is only for a node that was judged in full and found well.
export function conclusions(status, now) {
  const cards = findingCards(status, now);
  if (status.unchecked.length) {
    const line = (text) => keyed(text.replace(/[\d.]+ (s|min|h)\b/g, ""), element("p", "", ...withCode(text)));
    cards.push(element("article", "card finding unknown",
      element("h3", "", "Could not judge"), ...status.unchecked.map(line)));
  }
  if (cards.length) return cards;
  const [tone, text] = status.gpus.length ? ["fine", "No findings."] : ["unknown", "No GPUs."];
  return [element("p", `card finding ${tone}`, text)];
}
