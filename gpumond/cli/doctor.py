import argparse
import textwrap
from itertools import chain
from pathlib import Path

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.doctor.gpus import examine_gpus
from gpumond.health.doctor.slurm import examine_slurm
from gpumond.health.node_status import read_status
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.wording.terminal import WIDTH
from gpumond.wording.text import printable

READ_SECONDS = 15.0
MARGIN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, SlurmSettings, "slurm.")


def run(args: argparse.Namespace) -> int:
    config = layers.load(Config, args)
    node = read_status(config, READ_SECONDS)
    failed = False
    gpu_results = examine_gpus(node, config.slurm.procfs, Path("/dev"))
    for result in chain(gpu_results, examine_slurm(node, config)):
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
