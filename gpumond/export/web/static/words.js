// Numbers, times and names as text.

export const ABSENT = "–";
export const LEAST = 0.005; // a smaller share reads as 0%
const STATES = ["working", "waiting", "idle", "unknown"];

export const known = (value) => typeof value === "number";
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const percent = (ratio) => (known(ratio) ? `${Math.round(ratio * 100)}%` : ABSENT);
export const watts = (value) => (known(value) ? `${Math.round(value)} W` : ABSENT);
export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
export const gpuWord = (count) => (count > 1 ? "GPUs" : "GPU");

export function span(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  return seconds >= 120 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds)} s`;
}

export function age(time, now) {
  const seconds = Math.abs(now - time);
  return seconds >= 2 * 86400 ? `${Math.round(seconds / 86400)} days` : span(seconds);
}

// The time of day, with the date unless that is today's.
export function clock(time, now) {
  const [then, today] = [time, now].map((seconds) => new Date(seconds * 1000));
  if (then.toDateString() === today.toDateString()) return then.toLocaleTimeString();
  return then.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

export const past = (time, now) => `${clock(time, now)} (${age(time, now)} ago)`;

export function energy(joules) {
  if (!known(joules)) return ABSENT;
  return joules >= 3.6e6 ? `${(joules / 3.6e6).toFixed(2)} kWh` : `${(joules / 3600).toFixed(1)} Wh`;
}

// About as many digits as an estimate has.
export const step = (seconds) =>
  `${seconds < 1 ? seconds.toPrecision(2) : seconds.toFixed(seconds < 10 ? 2 : 1)} s`;

// Of a time split. What was not observed is unknown, and the other states are then absent.
// Unsplit time is called busy and not working. If nothing else ran, waiting is not known either.
export function shares(...splits) {
  const sum = (state) => splits.reduce((total, split) => total + (split[`${state}_seconds`] ?? 0), 0);
  const whole = STATES.map(sum).reduce((a, b) => a + b);
  const measured = (state) => whole && splits.some((split) => known(split[`${state}_seconds`]));
  const share = (state) => (measured(state) ? sum(state) / whole : null);
  const parts = { working: null, busy: null, ...Object.fromEntries(STATES.map((state) => [state, share(state)])) };
  if (share("unsplit") >= LEAST) {
    parts.busy = share("unsplit");
    parts.working -= parts.busy;
    if (parts.working < LEAST) {
      parts.working = null;
      if (parts.waiting < LEAST) parts.waiting = null;
    }
  }
  return parts;
}

export function holders(ids, jobs) {
  const userOf = (id) => jobs.find((job) => job.job_id === id)?.user;
  return ids.map((id) => joined(`job ${id}`, userOf(id))).join(", ");
}
