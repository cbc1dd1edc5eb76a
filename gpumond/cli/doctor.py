import argparse
import textwrap
from pathlib import Path

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.doctor.gpus import examine_gpus
from gpumond.health.doctor.note import Note
from gpumond.health.doctor.slurm import examine_slurm
from gpumond.health.node_status import look
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.wording.terminal import WIDTH
from gpumond.wording.text import printable

LOOK_SECONDS = 15.0
MARGIN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, SlurmSettings, "slurm.")


def run(args: argparse.Namespace) -> int:
    config = layers.load(Config, args)
    seen = look(config, LOOK_SECONDS)
    notes = []
    for part in examine_gpus(seen, config.slurm.procfs, Path("/dev")), examine_slurm(seen, config):
        for note in part:
            print(_render(note), flush=True)
            notes.append(note)
    return int(any(note.level == "FAIL" for note in notes))


def _render(note: Note) -> str:
    lines = [_wrap(f"{note.level:6}{note.topic}", note.text)]
    if note.fix:
        lines.append(_wrap("", f"Fix: {note.fix}"))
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
