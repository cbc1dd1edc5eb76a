"""A few lines on one job, as the epilog appends them to its output."""

from collections.abc import Iterator

from gpumond.export.status_schema import LiveJobJson, StatusJson
from gpumond.model.errors import UserError
from gpumond.model.shares import shares
from gpumond.model.text import energy, gpu_names, printable, size, span
from gpumond.wording.figures import host_usage
from gpumond.wording.findings import by_gpu
from gpumond.wording.terminal import describe_symptoms, not_judged, paragraph

SHORTEST_TO_JUDGE = 60.0
MOSTLY = 0.5
PROFILE = "`gpumond profile -- COMMAND`"


def job_summary(status: StatusJson, job_id: str) -> str:
    job = next((job for job in status["jobs"] if job["job_id"] == job_id), None)
    if not job:
        raise UserError(f"job {job_id} holds no GPU on this node, and held none just now")
    watched = (job["end"] or status["time"]) - job["start"]
    simulated = " (simulated)" if status["source"] == "demo" else ""
    title = f"gpumond: job {job_id} on {status['node']}{simulated}"
    partial = "Partial: gpumond did not see this job begin, or did not see it end." * job["partial"]
    facts = partial, _time(job), " ".join(_resources(job)), " ".join(host_usage(job))
    lines = [printable(f"{title}, {gpu_names(job['gpus'])}, watched for {span(watched)}")]
    lines += map(paragraph, filter(None, facts))
    lines += map(describe_symptoms, by_gpu(one | {"job_id": None} for one in job["findings"]))
    if watched >= SHORTEST_TO_JUDGE and not job["findings"] and (advice := _advice(job)):
        lines.append(paragraph(f"Next: {advice}"))
    return "\n".join([*lines, *not_judged(job["unchecked"])])


def _advice(job: LiveJobJson) -> str | None:
    """Unknown time is no evidence of waste."""
    split = shares(job)
    if split.get("idle", 0) > MOSTLY:
        return f"The GPUs were mostly idle. Ask for fewer, or find out why with {PROFILE}."
    if split.get("idle", 0) + split.get("waiting", 0) > MOSTLY:
        return f"The GPUs worked for under half of the time. Find out why with {PROFILE}."
    return None


def _time(job: LiveJobJson) -> str:
    if job["idle_seconds"] is None:
        return "GPU time: not measured"
    text = ", ".join(f"{share:.0%} {state}" for state, share in shares(job).items())
    busy = {"working": job["working_seconds"], "waiting": job["waiting_seconds"]}
    if absent := [state for state, seconds in busy.items() if seconds is None]:
        text += f"; {' and '.join(absent)} cannot be measured under MIG"
    return f"GPU time: {text}"


def _resources(job: LiveJobJson) -> Iterator[str]:
    if (joules := job["energy_joules"]) is not None:
        yield f"Energy: {energy(joules)}."
    if (peak := job["peak_memory_bytes"]) is not None:
        yield f"Peak memory on one GPU: {size(peak)}."
