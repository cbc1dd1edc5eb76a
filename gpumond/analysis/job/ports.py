"""The faulty network ports that a job depended on, and the findings that they explain."""

from collections.abc import Iterator

from gpumond.analysis.run.summary import Summary
from gpumond.history.prometheus.job_history import JobHistory, NodeHistory
from gpumond.model.finding import Finding
from gpumond.model.grouping import grouped
from gpumond.model.port import PortFault


def with_ports(summary: Summary, history: JobHistory, end: float) -> Summary:
    """A job on one node needs no port, unless that node has seen it use one."""
    uses_ports = len(history.nodes) > 1 or any(one.cause == "port" for _, one in summary.findings)
    faults = [pair for node in history.nodes if uses_ports for pair in _faults(node, history, end)]
    named = {fault.node for fault, _ in faults}

    def explained(finding: Finding) -> Finding:
        return finding.with_ports(
            fault
            for fault, one in faults
            if one.start < (finding.end or end) and finding.start < (one.end or end)
        )

    # A node's own finding has no port's name. It stays for a fault that explains no waiting.
    own = (
        (node, explained(one))
        for node, one in summary.findings
        if one.kind != "network_fault" or (uses_ports and node not in named)
    )
    return summary._replace(findings=(*own, *((fault.node, one) for fault, one in faults)))


def _faults(
    node: NodeHistory, history: JobHistory, end: float
) -> Iterator[tuple[PortFault, Finding]]:
    """One for each port. A port that flaps is sometimes seen down, which is the same fault."""
    samples = grouped(
        (labels["port"], (downs, time, labels["cause"]))
        for labels, points in node.events["ports"]
        for time, downs in points
    )
    for port, each in samples.items():
        downs, _, cause = max(each)
        times = [time for _, time, _ in each]
        fault = PortFault(port, "port_flapping" if downs > 1 else cause, int(downs), node=node.name)
        start = max(min(times) - history.step, node.start)
        until = max(times) if max(times) < end - history.step else None
        finding = Finding("network_fault", "warning", (), (), start, start, fault, fault.cause)
        yield fault, finding._replace(job_id=history.run.job_id, end=until)
