"""All of our families, in the groups that a site may drop."""

from collections.abc import Callable, Iterator

from gpumond.export.family import Family, Labelled, gpu_labels
from gpumond.export.metrics import daemon, findings, jobs, nvlink, peers, readings, verdicts
from gpumond.export.settings import MetricsSettings
from gpumond.model.snapshot import Snapshot

SUBJECTS: list[tuple[str | None, Callable[[Snapshot, Labelled], Iterator[Family]]]] = [
    (None, daemon.health),
    (None, readings.identity),
    (None, readings.table),
    (None, verdicts.verdicts),
    (None, findings.findings),
    (None, jobs.holders),
    (None, peers.peers),
    ("accounting", jobs.accounts),
    ("clocks", readings.clock_reasons),
    ("window", readings.last_minute),
    ("mig", readings.instances),
    ("nvlink", nvlink.by_gpu),
    ("links", nvlink.by_link),
    ("link-detail", nvlink.link_detail),
]


def families(snapshot: Snapshot, settings: MetricsSettings) -> Iterator[Family]:
    dropped = settings.drop if settings.link_detail else settings.drop | {"link-detail"}
    gpus = [(gpu_labels(gpu.card), gpu) for gpu in snapshot.frame.gpus]
    for group, subject in SUBJECTS:
        if group not in dropped:
            yield from subject(snapshot, gpus)
