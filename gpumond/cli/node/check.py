"""`check` reports a mistake in its settings and goes on, since a broken node must still drain."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import TypeVar

from gpumond.cli.output import complain
from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.health.check import check, status_line
from gpumond.model.errors import UserError
from gpumond.model.finding import OPTIONAL_DRAINS
from gpumond.model.settings import one_of, parsed, switch, whole_number

T = TypeVar("T")

_OPTIONS = "drain", "drain-on", "expect-gpus"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Each takes a missing value too, so that run() can report that and go on.
    add = partial(parser.add_argument, nargs="?", const="(nothing)")
    help = "fewer GPUs than this is critical (default: the setting expect.gpus)"
    add("--expect-gpus", metavar="N", help=help)
    add("--drain", const="true", metavar="BOOL", help="under Slurm, drain the node if it is broken")
    add("--drain-on", metavar="KINDS", help=f"also drain for: {', '.join(OPTIONAL_DRAINS)}")
    help = "drain nothing, and exit with 2 only if --drain would; for NHC"
    parser.add_argument("--dry-run", action="store_true", help=help)
    parser.add_argument("--config", metavar="FILE", help="the daemon's TOML file of settings")


def run(args: argparse.Namespace) -> int:
    errors: list[UserError] = []
    given = _given(args, errors)
    may_drain = _is_on(*given.get("drain", ("false", "")), errors)
    also_drain, place = given.get("drain-on", ("", ""))
    words = also_drain.replace(",", " ").split()
    kinds = {_parsed(one_of(*OPTIONAL_DRAINS), word, place, errors) or "" for word in words}
    config = layers.load(Config, args, errors.append)
    if args.expect_gpus is not None:
        gpus = _parsed(whole_number(0, 1024), args.expect_gpus, "--expect-gpus", errors)
        if gpus is not None:
            config = replace(config, expect=replace(config.expect, gpus=gpus))
    mistakes = list(map(str, errors))
    found, remark = check(config, may_drain, kinds, args.dry_run, mistakes)
    for mistake in mistakes:
        complain(mistake)
    print(status_line(found, remark))
    return found[0].level


def _given(args: argparse.Namespace, errors: list[UserError]) -> dict[str, tuple[str, str]]:
    """Each option's text, and the flag or variable that gave it. A misspelt `drain` counts."""
    given = {}
    for variable, text in os.environ.items():
        name = variable.removeprefix("GPUMOND_").lower().replace("_", "-")
        if variable.startswith("GPUMOND_") and text and (meant := _meant(name)):
            if variable != (right := layers.variable(meant)):
                errors.append(UserError(f"unknown variable {variable}; did you mean {right}?"))
            if variable == right or (meant == "drain" and not os.environ.get(right)):
                given[meant] = text, variable
    if args.unknown:
        errors.append(UserError(f"unrecognized arguments: {' '.join(args.unknown)}"))
    for flag, _, text in (word.partition("=") for word in args.unknown):
        if _meant(flag.lstrip("-").lower()) == "drain":
            given["drain"] = text or "true", flag
    for name, text in ("drain", args.drain), ("drain-on", args.drain_on):
        if text is not None:
            given[name] = text, f"--{name}"
    return given


def _meant(name: str) -> str | None:
    """Only a slip of a letter or so: `no-drain` does not mean `drain`."""
    alike = [option for option in _OPTIONS if abs(len(option) - len(name)) <= 1]
    return next(iter(get_close_matches(name, alike, 1, 0.8)), None)


def _parsed(parse: Callable[[str], T], text: str, place: str, errors: list[UserError]) -> T | None:
    try:
        return parsed(parse, text, place)
    except UserError as error:
        errors.append(error)
        return None


def _is_on(text: str, place: str, errors: list[UserError]) -> bool:
    if (is_on := _parsed(switch, text, place, errors)) is not None:
        return is_on
    # Whoever sets it wants draining, unless the word looks like a refusal.
    words = "true", "yes", "on", "enabled", "false", "no", "off", "0", "never", "none", "disabled"
    nearest = get_close_matches(text.strip().lower(), words, 1, 0.5)
    return not nearest or nearest[0] in words[:4]
