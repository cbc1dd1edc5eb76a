import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.check import check, status_line
from gpumond.health.problems import OPTIONAL_DRAINS
from gpumond.model.settings import number, parsed, some_of, switch

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--expect-gpus", metavar="N", help="fewer GPUs than this is critical")
    parser.add_argument(
        "--drain",
        action="store_const",
        const="true",
        help="drain the node through scontrol if a GPU is broken",
    )
    parser.add_argument(
        "--drain-on", metavar="KINDS", help=f"also drain for: {', '.join(OPTIONAL_DRAINS)}"
    )
    parser.add_argument("--config", metavar="FILE", help="the daemon's TOML file of settings")


def run(args: argparse.Namespace) -> int:
    expected = _option(args, "expect-gpus", number(0, 1024), "0")
    may_drain = _option(args, "drain", switch, "false")
    also_drain = _option(args, "drain-on", some_of(*OPTIONAL_DRAINS), "")
    found, remark = check(layers.load(Config, args), int(expected), may_drain, also_drain)
    print(status_line(found, remark))
    return found[0].level


def _option(args: argparse.Namespace, name: str, parse: Callable[[str], T], default: str) -> T:
    flag, variable = getattr(args, name.replace("-", "_")), layers.variable(name)
    text = os.environ.get(variable) or default if flag is None else flag
    return parsed(parse, text, variable if flag is None else f"--{name}")
