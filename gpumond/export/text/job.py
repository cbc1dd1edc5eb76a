"""A few lines on one job, as the epilog appends them to its output."""

from gpumond.model.errors import UserError
from gpumond.model.shares import shares
from gpumond.model.snapshot import Json
from gpumond.model.text import count, energy, gpu_names, printable, size, span
from gpumond.wording.symptoms import by_gpu
from gpumond.wording.terminal import describe_symptoms, not_judged, paragraph

SHORTEST_TO_JUDGE = 60.0
MOSTLY = 0.5
PROFILE = "`gpumond profile -- COMMAND`"


def job_summary(status: Json, job_id: str) -> str:
    job = next((job for job in status["jobs"] if job["job_id"] == job_id), None)
    if not job:
        raise UserError(f"job {job_id} holds no GPU on this node, and held none just now")
    watched = (job["end"] or status["time"]) - job["start"]
    simulated = " (simulated)" if status["source"] == "demo" else ""
    title = f"gpumond: job {job_id} on {status['node']}{simulated}"
    lines = [printable(f"{title}, {gpu_names(job['gpus'])}, watched for {span(watched)}")]
    if job["partial"]:
        lines.append(
            paragraph("Partial: gpumond did not see this job begin, or did not see it end.")
        )
    lines += [paragraph(text) for text in (_time(job), _resources(job), _host(job)) if text]
    lines += map(describe_symptoms, by_gpu(one | {"job_id": None} for one in job["findings"]))
    if watched >= SHORTEST_TO_JUDGE and not job["findings"] and (advice := _advice(job)):
        lines.append(paragraph(f"Next: {advice}"))
    return "\n".join([*lines, *not_judged(job["unchecked"])])


def _advice(job: Json) -> str | None:
    """Unknown time is no evidence of waste."""
    split = shares(job)
    if split.get("idle", 0) > MOSTLY:
        return f"The GPUs were mostly idle. Ask for fewer, or find out why with {PROFILE}."
    if split.get("idle", 0) + split.get("waiting", 0) > MOSTLY:
        return f"The GPUs worked for under half of the time. Find out why with {PROFILE}."
    return None


def _time(job: Json) -> str:
    if job["idle_seconds"] is None:
        return "GPU time: not measured"
    text = ", ".join(f"{share:.0%} {state}" for state, share in shares(job).items())
    if absent := [state for state in ("working", "waiting") if job[f"{state}_seconds"] is None]:
        text += f"; {' and '.join(absent)} cannot be measured under MIG"
    return f"GPU time: {text}"


def _host(job: Json) -> str:
    """A daemon of release 0.2 has none of these."""
    seconds, cpus = job.get("cpu_seconds"), job.get("cpus")
    peak, limit = job.get("host_memory_peak_bytes"), job.get("host_memory_limit_bytes")
    parts = []
    if seconds is not None:
        allocated = f", with {count(cpus, 'CPU')} allocated" if cpus else ""
        parts.append(f"CPU time: {span(seconds)}{allocated}.")
    if peak is not None:
        least = "at least " * (job["host_memory_source"] == "processes")
        parts.append(
            f"Peak host memory: {least}{size(peak)}{f' of {size(limit)}' if limit else ''}."
        )
    return " ".join(parts)


def _resources(job: Json) -> str:
    joules, peak = job["energy_joules"], job["peak_memory_bytes"]
    parts = (
        joules is not None and f"Energy: {energy(joules)}.",
        peak is not None and f"Peak memory on one GPU: {size(peak)}.",
    )
    return " ".join(part for part in parts if part)
