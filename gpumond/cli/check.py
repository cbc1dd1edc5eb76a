import argparse
import os
import time
from collections.abc import Callable
from typing import TypeVar

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.drain import drain
from gpumond.health.node_status import look
from gpumond.health.problems import OPTIONAL_DRAINS, Context, Level, Problem, problems
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.inside import own_job
from gpumond.model.settings import number, parsed, some_of, switch
from gpumond.wording.text import count, printable

T = TypeVar("T")

LOOK_SECONDS, TOTAL_SECONDS = 7.0, 9.0
SHOWN = 3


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
    start = time.monotonic()
    expected = _option(args, "expect-gpus", number(0, 1024), "0")
    may_drain = _option(args, "drain", switch, "false")
    also_drain = _option(args, "drain-on", some_of(*OPTIONAL_DRAINS), "")
    config = layers.load(Config, args)

    status, through = look(config, LOOK_SECONDS)
    found, notes = [Problem(Level.UNKNOWN, "the daemon does not answer")], []
    if status:
        in_job = own_job(config.slurm.procfs, config.slurm.cgroupfs) is not None
        context = Context(time.time(), through == "daemon", in_job, int(expected), also_drain)
        found = problems(status, context)
        if not found:
            found = [Problem(Level.OK, f"no fault on {count(len(status['gpus']), 'GPU')}")]
        if status["source"] == "demo":
            notes.append("simulated")
        elif through == "driver" and status["nvml"]["up"]:
            notes.append("no daemon, so XIDs and what needs history are not covered")
    if may_drain and (reasons := [p.drain_reason for p in found if p.drain_reason]):
        site = find_config(config.slurm.node_name, config.node_name)
        left = max(2.0, start + TOTAL_SECONDS - time.monotonic())
        notes = [drain(site, "; ".join(reasons), left)]

    texts = [problem.text for problem in found[:SHOWN]]
    texts += [f"and {len(found) - SHOWN} more"] * (len(found) > SHOWN)
    line = f"{found[0].level.name}: {'; '.join(texts)}" + "".join(f" ({note})" for note in notes)
    print(printable(line).replace("|", "/"))  # to Nagios, a bar starts the performance data
    return found[0].level


def _option(args: argparse.Namespace, name: str, parse: Callable[[str], T], default: str) -> T:
    flag, variable = getattr(args, name.replace("-", "_")), layers.variable(name)
    text = os.environ.get(variable) or default if flag is None else flag
    return parsed(parse, text, variable if flag is None else f"--{name}")
