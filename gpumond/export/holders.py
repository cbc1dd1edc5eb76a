"""The rows of other exporters: one for each GPU or MIG instance, and each job that holds it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpumond.model.gpu import Gpu, MigInstance, Values
from gpumond.model.job import Job
from gpumond.model.snapshot import Frame

# What differs among the instances of a card. Power, clocks and health are the whole card's.
_OF_AN_INSTANCE = ("_ratio", "_bytes", "_bytes_per_second")


class HolderRow(NamedTuple):
    gpu: Gpu
    instance: MigInstance | None
    job: Job | None
    values: Values


def rows(frame: Frame) -> Iterator[HolderRow]:
    on_gpu = frame.allocation.holders_by_gpu()
    for gpu in frame.gpus:
        # Those exporters know only a scheduler's jobs; a launcher's pid would split their series.
        jobs = [job for job in on_gpu.get(gpu.card.key, ()) if job.scheduled]
        for instance in gpu.instances or (None,):
            holders = {job.id: job for job in jobs if _holds(job, gpu, instance)}
            values = _values(gpu, instance)
            for job in holders.values() or (None,):
                yield HolderRow(gpu, instance, job, values)


def by_gpu_instance(rows: Iterable[HolderRow]) -> Iterator[HolderRow]:
    """Joins the compute instances of each GPU instance, whose readings are the same."""
    joined: dict[tuple[str, int | None], dict[str, HolderRow]] = {}
    for row in rows:
        place = row.gpu.card.key, row.instance.gpu_instance if row.instance else None
        joined.setdefault(place, {}).setdefault(row.job.id if row.job else "", row)
    for by_job in joined.values():
        yield from [row for row in by_job.values() if row.job] or by_job.values()


def _holds(job: Job, gpu: Gpu, instance: MigInstance | None) -> bool:
    return any(
        hold.gpu == gpu.card.key and (instance is None or hold.mig_uuid in (None, instance.uuid))
        for hold in job.holds
    )


def _values(gpu: Gpu, instance: MigInstance | None) -> Values:
    if instance is None:
        return gpu.values
    shared = {name: v for name, v in gpu.values.items() if not name.endswith(_OF_AN_INSTANCE)}
    return {**shared, **instance.values}
