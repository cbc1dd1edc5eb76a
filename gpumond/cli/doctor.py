import argparse
import textwrap
from pathlib import Path

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.doctor.diagnosis import Diagnosis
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
    diagnoses = []
    for section in (
        examine_gpus(node, config.slurm.procfs, Path("/dev")),
        examine_slurm(node, config),
    ):
        for diagnosis in section:
            print(_render(diagnosis), flush=True)
            diagnoses.append(diagnosis)
    return int(any(diagnosis.level == "FAIL" for diagnosis in diagnoses))


def _render(diagnosis: Diagnosis) -> str:
    lines = [_wrap(f"{diagnosis.level:6}{diagnosis.topic}", diagnosis.text)]
    if diagnosis.fix:
        lines.append(_wrap("", f"Fix: {diagnosis.fix}"))
    return "\n".join(lines)


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=label.ljust(MARGIN),
        subsequent_indent=" " * MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )
