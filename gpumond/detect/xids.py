"""The `gpu_fault` findings that XIDs raise."""

from collections.abc import Iterator

from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import XidCount
from gpumond.model.gpu import Gpu
from gpumond.model.xids import explain

_XID_CAUSES = {64: "remap_failed", 94: "ecc", 95: "uncontained_ecc", 140: "uncontained_ecc"}


class XidMemory:
    """Keeps a hardware XID in view for a while, with the job that ran when it came."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._seen: dict[tuple[str, int], tuple[float, int, Condition]] = {}

    def note(self, gpu: Gpu, job_id: str | None, now: float) -> bool:
        """Returns whether any of the GPU's XIDs is the hardware's."""
        faults = [xid for xid in gpu.xids if explain(xid.code).hardware]
        for code, time in faults:
            key, needs_reset = (gpu.card.key, code), explain(code).needs_reset
            count = self._seen[key][1] + 1 if key in self._seen else 1
            self._seen[key] = now, count, Condition(
                "gpu_fault",
                key,
                "critical" if needs_reset else "warning",
                _XID_CAUSES.get(code, "xid_reset" if needs_reset else "xid"),
                (gpu.card,),
                XidCount(code, count),
                job_id,
                start=time,
                lingers=False,
            )  # fmt: skip
        return bool(faults)

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, (time, _, condition) in list(self._seen.items()):
            if now - time < self._seconds:
                yield condition
            else:
                del self._seen[key]
