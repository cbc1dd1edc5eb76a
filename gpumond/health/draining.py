"""Which faults drain a node, and the reason that the scheduler is given."""

import re
from collections.abc import Container

from gpumond.export.status_schema import StatusJson
from gpumond.model.finding import OPTIONAL_DRAINS
from gpumond.wording.findings import FindingJson

UNANSWERING_SECONDS = 300.0
PREFIX = "gpumond: "
_ALWAYS = "lost", "uncontained_ecc", "remap_failed", "xid_reset", "fabric_down"
# A program can cause these on a healthy node: by a bug, by being killed in mid-kernel, or by
# drawing more power on one GPU than on the others. An unknown XID or an unread port proves nothing.
_NEVER = "xid_of_job", "xid_unknown", "stuck_gauge", "low_clock", "port_unreadable"
_GRAVEST_FIRST = (
    *("lost", "missing", "driver", "unanswering", "remap_failed", "uncontained_ecc", "xid_reset"),
    *("fabric_down", *OPTIONAL_DRAINS, "imex_recovery"),
)
# A reason begins with its fault's name, as in `GPU 2 lost:`, `GPU missing:` or `NVIDIA driver:`.
_OUR_REASON = re.compile(PREFIX + r"(?:GPUs? [-0-9, ]*|NVIDIA |)(\w+): ")


def fault_name(finding: FindingJson) -> str:
    is_named = finding["kind"] == "gpu_fault" or finding["cause"] in OPTIONAL_DRAINS
    return (is_named and finding["cause"]) or finding["kind"]


def drains(
    finding: FindingJson, status: StatusJson, also: Container[str], expects_gpus: bool
) -> bool:
    name, gpus = fault_name(finding), status["gpus"]
    if finding["cause"] in _NEVER:
        return False
    if name == "unanswering":
        return status["time"] - finding["start"] >= UNANSWERING_SECONDS
    if name in _ALWAYS or name in also or finding["kind"] in also:
        return True
    if name == "reset_needed":  # a GPU that refuses every call can run no job
        return any(gpu["fault"] == name and gpu["index"] in finding["gpus"] for gpu in gpus)
    if name == "all_links_down" and expects_gpus:
        return {link["state"] for gpu in gpus for link in gpu["links"]} == {"down"}
    return False


def gravity(fault: str) -> int:
    """Higher for a graver fault. Zero for a name that is none of ours."""
    return len(_GRAVEST_FIRST) - _GRAVEST_FIRST.index(fault) if fault in _GRAVEST_FIRST else 0


def supersedes(fault: str, old_reason: str) -> bool:
    """Whether the reason that the scheduler has is our own, and for a lesser fault."""
    named = _OUR_REASON.match(old_reason)
    return named is not None and 0 < gravity(named[1]) < gravity(fault)
