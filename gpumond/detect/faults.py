"""`gpu_fault` and `sensor_fault`."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumond.detect.register import Sign
from gpumond.detect.track import Track
from gpumond.model.finding import Severity
from gpumond.model.gpu import Gpu
from gpumond.model.xids import explain

_SENSOR_SECONDS = 120  # longer than one bad read of a slow tier is repeated, and than ECC scrubbing
_RESET = "Drain the node, run `gpumond pause`, and reset the GPU with `nvidia-smi -r`."
_XID_CAUSES = {64: "remap_failed", 94: "ecc", 95: "uncontained_ecc", 140: "uncontained_ecc"}


class _Flag(NamedTuple):
    cause: str
    severity: Severity
    evidence: str
    advice: str


# Readings that are a fault whenever they are above zero.
_FLAGS = {
    "ecc_uncorrected_errors_total": _Flag(
        "ecc",
        "warning",
        "has had uncorrectable ECC errors since the driver was loaded: {:.0f}",
        "Distrust the job that met them. Reset the GPU when it is next free.",
    ),
    "row_remap_failed": _Flag(
        "remap_failed",
        "critical",
        "has failed to remap a bad memory row",
        "Drain the node and ask the vendor for a replacement.",
    ),
    "row_remap_pending": _Flag(
        "remap_pending",
        "warning",
        "has a bad memory row that stays in use until it is reset",
        "Reset the GPU when it is next free.",
    ),
    "page_retirement_pending": _Flag(
        "remap_pending",
        "warning",
        "has a bad memory page that stays in use until the driver is reloaded",
        "Reboot the node when it is next free.",
    ),
    "recovery_action": _Flag(
        "reset_needed",
        "critical",
        "needs recovery, says the driver (action {:.0f})",
        f"{_RESET} Action 2 calls for a reboot instead.",
    ),
}


class XidMemory:
    """Keeps a hardware XID in view for a while, with the job that ran when it came."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._signs: dict[tuple[str, int], tuple[float, int, Sign]] = {}

    def note(self, gpu: Gpu, job_id: str | None, now: float) -> bool:
        """Returns whether any of the GPU's XIDs is the hardware's."""
        card = gpu.card
        faults = [xid for xid in gpu.xids if explain(xid.code).hardware]
        for code, time in faults:
            meaning = explain(code)
            earlier = self._signs.get((card.key, code))
            count = earlier[1] + 1 if earlier else 1
            times = f" {count} times" if count > 1 else ""
            self._signs[card.key, code] = now, count, Sign(
                "gpu_fault",
                (card.key, code),
                "critical" if meaning.needs_reset else "warning",
                _XID_CAUSES.get(code, "xid_reset" if meaning.needs_reset else "xid"),
                (card,),
                f"GPU {card.index} reported XID {code}{times}: {meaning.meaning}.",
                meaning.action,
                job_id,
                start=time,
                lingers=False,
            )  # fmt: skip
        return bool(faults)

    def signs(self, now: float) -> list[Sign]:
        self._signs = {k: seen for k, seen in self._signs.items() if now - seen[0] < self._seconds}
        return [sign for _, _, sign in self._signs.values()]


def gpu_faults(gpu: Gpu, job_id: str | None) -> Iterator[Sign]:
    card = gpu.card
    if gpu.fault not in (None, "denied"):
        yield _unreadable(gpu, job_id)
    for name in filter(gpu.values.__contains__, _FLAGS):
        if (value := gpu.values[name]) > 0:
            cause, severity, evidence, advice = _FLAGS[name]
            evidence = f"GPU {card.index} {evidence.format(value)}."
            yield Sign(
                "gpu_fault", (card.key, name), severity, cause, (card,), evidence, advice, job_id
            )


def _unreadable(gpu: Gpu, job_id: str | None) -> Sign:
    card = gpu.card
    if gpu.fault == "lost":
        cause, evidence = "lost", f"The driver has lost GPU {card.index}."
        advice = "Look for XID 79 in the kernel log. Drain and reboot the node."
    else:
        verb = "hang" if gpu.fault == "hung" else "crash" if gpu.fault == "crashed" else "fail"
        cause, evidence = "unanswering", f"Calls to the driver for GPU {card.index} {verb}."
        advice = "Look for XIDs in the kernel log. If it does not come back, drain and reboot."
    return Sign(
        "gpu_fault", (card.key, cause), "critical", cause, (card,), evidence, advice, job_id,
        start=gpu.fault_since, lingers=False,
    )  # fmt: skip


def sensor_faults(track: Track) -> Iterator[Sign]:
    gpu = track.gpu
    if track.mode == "stuck":
        yield _sensor(
            gpu,
            "stuck_gauge",
            "reads busy with no process and no memory in use",
            "This is the gauge, not a job: it can stick when a process is killed in mid-kernel. "
            "The next CUDA context usually clears it; otherwise reset the GPU.",
        )
    impossible = set(gpu.rejected)
    if track.limit and gpu.values.get("power_watts", 0) > 2 * track.limit:
        impossible.add("power_watts")
    if impossible:
        yield _sensor(
            gpu,
            "impossible_value",
            f"keeps giving values that cannot be true for {', '.join(sorted(impossible))}",
            "They are left out of every finding. Compare with nvidia-smi; a reset or a newer "
            "driver may cure it.",
        )


def _sensor(gpu: Gpu, cause: str, evidence: str, advice: str) -> Sign:
    card = gpu.card
    return Sign(
        "sensor_fault", (card.key, cause), "warning", cause, (card,),
        f"GPU {card.index} {evidence}.", advice, must_last=_SENSOR_SECONDS, read_at=gpu.read_at,
    )  # fmt: skip
