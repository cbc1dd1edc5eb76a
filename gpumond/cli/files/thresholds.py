"""Chooses the thresholds that a run's files are judged by."""

import argparse
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import mode
from typing import Any

from gpumond.daemon import layers
from gpumond.detect.thresholds import Thresholds
from gpumond.model.snapshot import Origin


@dataclass(frozen=True)
class _DetectSection:
    detect: Thresholds = field(default_factory=Thresholds)


class ThresholdChoice:
    """Flags and --config beat a recording's thresholds, which beat the environment's."""

    def __init__(self, args: argparse.Namespace) -> None:
        kind: Any = _DetectSection
        if args.config or os.environ.get(layers.variable("config")):
            from gpumond.daemon.config import Config  # to check the file's other keys too

            kind = Config
        # Here --interval describes the log, so it must not set the daemon's.
        args = argparse.Namespace(**vars(args) | {"interval": None})
        self._local: Thresholds = layers.load(kind, args).detect
        self._explicit = layers.given(kind, args, environment={}).keys()
        self._configured = layers.given(kind, args, os.environ).keys()

    def of_run(self, origins: Iterable[Origin]) -> Thresholds:
        """Where the recordings differ, the most common value counts, or else the first."""
        stored = [_stored(origin) for origin in origins if origin.thresholds]
        if not stored:
            return self._local
        chosen = {
            name: local if f"detect.{name}" in self._explicit else mode(s[name] for s in stored)
            for name, local in layers.numbers_of(self._local).items()
        }
        return layers.from_numbers(Thresholds, chosen)

    def notes(self, origin: Origin, chosen: Thresholds) -> list[str]:
        """Where a recording is not judged as `profile` judged it, or as this machine would."""
        if not origin.thresholds:
            return []
        notes, stored, local = [], _stored(origin), layers.numbers_of(self._local)
        for name, value in layers.numbers_of(chosen).items():
            key, recorded = f"detect.{name}", origin.thresholds.get(name, stored[name])
            judged = f"judged with {key} = {value:g}"
            if recorded != stored[name]:
                notes.append(f"{judged}, since the recorded value is not a valid one")
            elif value != recorded:
                why = "as you asked" if key in self._explicit else "like the other files"
                notes.append(f"{judged}, {why}; it was recorded with {recorded:g}")
            elif key in self._configured and value != local[name]:
                notes.append(
                    f"{judged}, as it was recorded; to use your environment's {local[name]:g}, "
                    f"give --{key}"
                )
        return notes


def _stored(origin: Origin) -> dict[str, float]:
    return layers.numbers_of(layers.from_numbers(Thresholds, origin.thresholds))
