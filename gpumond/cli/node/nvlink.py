import argparse
import contextlib
import time

from gpumond.cli.node.status import statuses_for, warn_if_unread
from gpumond.daemon.client import select
from gpumond.export.status_schema import StatusJson
from gpumond.export.text import links
from gpumond.model.errors import UserError

RATE_WAIT_SECONDS = 3.0

_VIEWS: list[tuple[str, str, links.View, str]] = [
    ("-s", "--status", links.state, "state and speed"),
    ("-c", "--capabilities", links.capabilities, "what each link can do"),
    ("-p", "--pcibusid", links.bus_id, "the far end's PCI bus id"),
    ("-R", "--remotelinkinfo", links.remote, "the far end's device and link"),
    ("-e", "--errorcounters", links.errors, "error counters"),
    ("-ec", "--crcerrorcounters", links.crc, "CRC errors; by link, as NVML has none by lane"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no option: each link's state and live rates."
    parser.add_argument("-i", "--id", help="only these GPUs: indexes, PCI bus ids or UUIDs")
    parser.add_argument("-l", "--link", type=int, help="only this link")
    for short, long, view, help in _VIEWS:
        parser.add_argument(short, long, dest="views", action="append_const", const=view, help=help)
    parser.add_argument(
        "-gt", "--getthroughput", choices=["d", "r"], help="bytes so far: d payload, r raw"
    )


def run(args: argparse.Namespace) -> int:
    counters = {"d": [links.payload], "r": [links.raw], None: []}[args.getthroughput]
    views = [*(args.views or ()), *counters] or [links.rates]
    with contextlib.closing(statuses_for(args)) as statuses:
        status, deadline = select(next(statuses), args.id), time.monotonic() + RATE_WAIT_SECONDS
        while links.rates in views and _awaits_rates(status) and time.monotonic() < deadline:
            time.sleep(0.5)
            status = select(next(statuses), args.id)
    numbers = {link["number"] for gpu in status["gpus"] for link in gpu["links"]}
    if numbers and args.link not in (None, *numbers):
        raise UserError(f"there is no link {args.link}; they are {min(numbers)} to {max(numbers)}")
    for line in links.describe(status, views, args.link):
        print(line)
    return warn_if_unread(status)


def _awaits_rates(status: StatusJson) -> bool:
    counted = [link["traffic"] for gpu in status["gpus"] for link in gpu["links"]]
    return any(counted) and not any("transmit_bytes_per_second" in one for one in counted)
