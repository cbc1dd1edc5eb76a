"""The words for what Prometheus holds: findings known by their labels, and impossible values."""

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model.evidence import Scraped
from gpumond.model.finding import IMBALANCES, Finding
from gpumond.model.text import gpu_names
from gpumond.model.xids import explain
from gpumond.wording.catalogue import CAUSES, FINDINGS
from gpumond.wording.ranks import cause_text

IMPOSSIBLE_VALUES = (
    "Prometheus has values that cannot be true, such as NaN or +Inf. They were left out, with the "
    "means and peaks that they spoil."
)


def scraped(finding: Finding, evidence: Scraped, share: str) -> str:
    """`share` words how much the GPUs waited, and may be empty."""
    kind, cause = finding.kind, finding.cause
    shown = finding.gpus if kind == "hang" else finding.suspects or finding.gpus
    whom, waited = gpu_names(card.index for card in shown), f"waited {share}".strip()
    why = CAUSES[cause].text if cause in CAUSES else ""
    if kind == "waiting":
        text = f"{whom} {waited}, and {why or 'no GPU of the job is proven to be the cause'}."
    elif kind in IMBALANCES:
        waiters = gpu_names(card.index for card in finding.gpus if card not in finding.suspects)
        if evidence.waiters:
            waiters = name_gpus((GpuRef(*ref) for ref in evidence.waiters), with_nodes=True)
            whom = name_gpus((GpuRef(*ref) for ref in evidence.suspects), with_nodes=True)
        text = f"{waiters} {waited} for {whom}{why and f', {why}'}."
    elif evidence.xid is not None:
        text = f"{whom} reported XID {evidence.xid}: {explain(evidence.xid).meaning}."
    else:
        detail = f" ({cause.replace('_', ' ')})" if cause else ""
        text = f"{whom} {FINDINGS[kind].text}{detail}."
    hosts = (
        cause_text(one, "its rank" if one.rank is None else f"rank {one.rank}")
        for one in finding.processes
    )
    return " ".join(filter(None, [text, *hosts]))
