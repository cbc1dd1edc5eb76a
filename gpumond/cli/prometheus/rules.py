"""gpumond rules: Prometheus's recording rules, with the numbers that the detector goes by."""

import argparse
from pathlib import Path

import jinja2

from gpumond.cli.prometheus.options import site_config
from gpumond.daemon import layers
from gpumond.detect import constants
from gpumond.detect.thresholds import Thresholds

# Where the template is in a wheel, and in a checkout.
_FOLDERS = Path(__file__).parent, Path(__file__).parents[3] / "deploy/prometheus"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, Thresholds, "detect.")


def run(args: argparse.Namespace) -> int:
    print(recording_rules(site_config(args).detect))
    return 0


def recording_rules(thresholds: Thresholds) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDERS),
        undefined=jinja2.StrictUndefined,
        finalize="{:g}".format,
    )
    return templates.get_template("recording.yml.j2").render(vars(constants) | vars(thresholds))
