"""All of our families, in the groups that a site may drop."""

from collections.abc import Callable, Iterator

from gpumond.export.exposition import Family, Labelled, gpu_labels
from gpumond.export.metrics import daemon, jobs, ports, readings, verdicts
from gpumond.export.settings import MetricsSettings
from gpumond.model.snapshot import Snapshot

SUBJECTS: list[tuple[str | None, Callable[[Snapshot, Labelled], Iterator[Family]]]] = [
    (None, daemon.health),
    (None, readings.identity),
    (None, readings.values),
    (None, verdicts.verdicts),
    (None, verdicts.findings),
    (None, jobs.holders),
    (None, jobs.stops),
    (None, verdicts.peers),
    (None, ports.ports),
    ("accounting", jobs.accounts),
    ("clocks", readings.clock_reasons),
    ("window", readings.last_minute),
    ("mig", readings.instances),
    ("nvlink", readings.links_by_gpu),
    ("links", readings.each_link),
    ("link-detail", readings.link_detail),
]


def families(snapshot: Snapshot, settings: MetricsSettings) -> Iterator[Family]:
    dropped = settings.drop if settings.link_detail else settings.drop | {"link-detail"}
    gpus = [(gpu_labels(gpu.card), gpu) for gpu in snapshot.frame.gpus]
    for group, subject in SUBJECTS:
        if group not in dropped:
            yield from subject(snapshot, gpus)
