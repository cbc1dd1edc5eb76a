import argparse
import sys

from gpumond.daemon import layers
from gpumond.daemon.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, Config, demo={"nargs": "?", "const": "mixed", "metavar": "SCENARIO"})


def run(args: argparse.Namespace) -> int:
    # structlog would load rich, where it is installed, for tracebacks that we never draw.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    from gpumond.daemon import log
    from gpumond.daemon.service import Service

    writer = log.Writer()
    try:
        Service(lambda: layers.load(Config, args), log.logger(writer)).run()
    finally:
        writer.close()
    return 0
