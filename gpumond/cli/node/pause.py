import argparse
import math
import sys

from gpumond.daemon.client import tell_daemon
from gpumond.model.settings import duration, parsed
from gpumond.model.text import span


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "resume by itself after this long (default: 15m)"
    parser.add_argument("--for", dest="length", metavar="DURATION", default="15m", help=help)


def run(args: argparse.Namespace) -> int:
    seconds = math.ceil(parsed(duration("1s", "1d"), args.length, "--for"))
    if not tell_daemon(args.state_dir, f"pause {seconds}")["released"]:
        print(
            "gpumond: paused, but a call that hangs in the driver still holds it", file=sys.stderr
        )
        return 1
    print(f"gpumond has let go of the driver for {span(seconds)}, or until `gpumond resume`.")
    return 0
