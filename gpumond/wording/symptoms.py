"""Puts the findings about one GPU together, so that a reader gets one next step for it."""

from collections.abc import Iterable

from gpumond.wording.findings import FindingJson

_SEVERITIES = "critical", "warning", "info"
# Causes and kinds. A remedy covers those after it: a replacement, a reboot, a reset, a repair.
_GRAVEST_FIRST = (
    *("remap_failed", "lost", "unanswering", "uncontained_ecc", "xid_reset", "reset_needed"),
    # No reset mends these, and they slow the GPU now, while a warning of a fault can wait.
    *("power_brake", "hardware_slowdown", "thermal"),
    *("gpu_fault", "nvlink_degraded", "throttled"),
)


def gravest_first(findings: Iterable[FindingJson]) -> list[FindingJson]:
    def rank(finding: FindingJson) -> tuple[int, int]:
        names = finding["cause"], finding["kind"]
        places = (place for place, name in enumerate(_GRAVEST_FIRST) if name in names)
        return _SEVERITIES.index(finding["severity"]), next(places, len(_GRAVEST_FIRST))

    return sorted(findings, key=rank)


def blamed(finding: FindingJson) -> tuple[int, ...]:
    """The suspects, or a finding's only GPU. Empty where no GPU stands out."""
    return tuple(finding["suspects"] or (finding["gpus"] if len(finding["gpus"]) == 1 else ()))


def by_gpu(findings: Iterable[FindingJson]) -> list[list[FindingJson]]:
    """Groups of findings that blame the same GPUs. The gravest leads each, and the whole."""
    groups: dict[object, list[FindingJson]] = {}
    for place, finding in enumerate(gravest_first(findings)):
        groups.setdefault(blamed(finding) or place, []).append(finding)
    return list(groups.values())
