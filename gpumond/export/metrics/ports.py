"""What the verdicts on InfiniBand and RoCE ports rest on. node_exporter has the raw counters."""

from collections.abc import Iterator

from gpumond.export.exposition import Family, Labelled, table
from gpumond.model.port import PortFault
from gpumond.model.snapshot import Snapshot

_FIGURES = {
    "up": "1 if an InfiniBand or RoCE port is active. Only ports that are or were in use appear.",
    "speed_bytes_per_second": "The rate at which the port's link runs.",
    "recent_downs": "Times that the port went down within detect.error-memory.",
    "recent_errors": "Errors that the port's link made within detect.error-memory.",
}


def ports(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    used, rows = snapshot.ports, []
    for port in used:
        up = None if port.up is None else int(port.up)
        figures = up, port.gbps * 1e9 / 8 if port.gbps else None, port.downs, port.errors
        rows.append(((port.name,), dict(zip(_FIGURES, figures, strict=True))))
    yield from table("gpumond_port_", _FIGURES, ("port",), rows)
    yield Family(
        "gpumond_port_fault",
        "1 while a network_fault lasts. With the cause ports_missing, it names no port.",
        ("port", "cause", "severity"),
        [
            ((port, one.cause or "", one.severity), 1)
            for one in snapshot.verdict.findings
            if one.kind == "network_fault"
            for port in [one.evidence.port if isinstance(one.evidence, PortFault) else ""]
        ],
    )
    yield Family(
        "gpumond_job_port_downs",
        "For each faulty port that may hold a job up: its recent downs during the job, even if 0.",
        ("job_id", "port", "cause"),
        [((job, one.name, f.cause), f.downs) for one in used for job, f in one.jobs.items()],
    )
