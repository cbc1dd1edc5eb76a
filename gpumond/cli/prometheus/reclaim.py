"""gpumond reclaim: warns the owners of hung and idle jobs, and then ends the jobs."""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path

from gpumond.cli.prometheus.options import add_server_arguments, connect, site_config
from gpumond.history.prometheus.stops import Views, read_views
from gpumond.jobs.scheduler import local_scheduler
from gpumond.model.text import printable
from gpumond.reclaim import policy, records
from gpumond.reclaim.act import Reclaimer

SITE_POLICY = Path("/etc/gpumond/reclaim.toml")
RECORDS = Path("/var/lib/gpumond-reclaim")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--apply", action="store_true", help="warn and end jobs; without it, only say what would")
    help = f"the site's policy (default: {SITE_POLICY}, or else one that ends nothing)"
    add("--policy", metavar="FILE", type=Path, help=help)
    help = f"the folder for the warnings given and the log of actions (default: {RECORDS})"
    add("--records", metavar="DIR", type=Path, default=RECORDS, help=help)
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path = args.policy or (SITE_POLICY if SITE_POLICY.exists() else None)
    rules = policy.load(path) if path else policy.SHIPPED
    client, scheduler = connect(args), local_scheduler(site_config(args).jobs)

    def look() -> Views:
        return read_views(client, args.cluster, scheduler.cluster(), time.time())

    with records.locked(args.records) if args.apply else nullcontext():
        reclaimer, said = Reclaimer(rules, scheduler, look, args.records), False
        for line in reclaimer.run(args.apply):
            print(printable(line), flush=True)
            said = True
    if not said:
        print("No node that Prometheus has data from reports a hung or idle job.")
    elif not args.apply:
        print("Nothing was done, since --apply was not given.")
    return int(reclaimer.needs_operator)
