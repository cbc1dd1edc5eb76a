import argparse
import textwrap
from itertools import chain
from pathlib import Path

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.doctor.gpus import examine_gpus, examine_jobs
from gpumond.health.doctor.names import examine_names
from gpumond.health.doctor.service import examine_service, started_status
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.text import printable
from gpumond.wording.terminal import WIDTH

MARGIN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, SlurmSettings, "slurm.")


def run(args: argparse.Namespace) -> int:
    config = layers.load(Config, args)
    service_results = list(examine_service())  # first, as it waits for one that is starting
    node = started_status(config)
    failed = False
    gpu_results = examine_gpus(node, config.slurm.procfs, Path("/dev"))
    job_results, name_results = examine_jobs(node, config), examine_names(node, config)
    for result in chain(service_results, gpu_results, job_results, name_results):
        print(_wrap(f"{result.level:6}{result.topic}", result.text), flush=True)
        if result.fix:
            print(_wrap("", f"Fix: {result.fix}"), flush=True)
        failed |= result.level == "FAIL"
    return int(failed)


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=label.ljust(MARGIN),
        subsequent_indent=" " * MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )
