"""`doctor` on the scheduler, which does its own checks."""

from collections.abc import Iterator

from gpumond.daemon.config import Config
from gpumond.health.node_status import NodeStatus
from gpumond.jobs.scheduler import local_scheduler
from gpumond.model.checkup import Checkup
from gpumond.model.gpu import Card, Gpu, MigInstance
from gpumond.model.snapshot import Json


def examine_jobs(node: NodeStatus, config: Config) -> Iterator[Checkup]:
    gpus = [_identity(gpu) for gpu in node.status["gpus"]] if node.status else []
    mismatches = node.status["attribution_mismatches"] if node.status else ()
    return local_scheduler(config.jobs).examine(gpus, mismatches)


def _identity(gpu: Json) -> Gpu:
    instances = (MigInstance(m["gpu_instance"], m["uuid"], m["profile"]) for m in gpu["mig"])
    card = Card(gpu["index"], gpu["uuid"], gpu["model"], gpu["minor"])
    return Gpu(card, instances=tuple(instances))
