"""Saves the jobs' accounts of a running 0.1 daemon, which has no state file, for its successor.

The packages run this just before they restart the service: python -m gpumond.daemon.handover DIR
"""

import sys
from pathlib import Path

from gpumond.daemon import state_file
from gpumond.daemon.client import ask_daemon
from gpumond.daemon.clock import Clock
from gpumond.daemon.state import State, from_json, to_json
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Json


def hand_over(folder: Path) -> None:
    status = ask_daemon(str(folder), "status")
    if status and status["version"].startswith("0.1.") and status["source"] != "demo":
        state_file.write(folder, _state(status), Clock(), owner=folder.stat().st_uid)


def _state(status: Json) -> State:
    """The status has most of the state file's keys, but names GPUs by their indexes."""
    cards, now = {gpu["index"]: gpu for gpu in status["gpus"]}, status["time"]

    def finding(found: Json) -> Json:
        gpus = {key: [cards[i] for i in found[key] if i in cards] for key in ("gpus", "suspects")}
        return found | gpus | {"end": found["end"] or now}

    def account(job: Json) -> Json:
        unread = {key: 0 for key in job if key.endswith("_seconds") and job[key] is None}
        return job | {
            **unread,
            "holds": [{"gpu": Card(i, cards[i]["uuid"]).key} for i in job["gpus"]],
            "counted_until": job["end"] or now,
            "partial": False,
            "findings": list(map(finding, job["findings"])),
        }

    known = {"paused_until": status["paused_until"], "jobs": list(map(account, status["jobs"]))}
    return from_json(to_json(State()) | known | {"findings": None}, shift=0)


if __name__ == "__main__":
    try:
        hand_over(Path(sys.argv[1]))
    except (UserError, OSError, KeyError, ValueError) as error:
        sys.exit(f"gpumond: the accounts of running jobs will be partial: {error}")
