"""`doctor` on the systemd service, and on a daemon or a driver that is still starting."""

import subprocess
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpumond.daemon.config import Config
from gpumond.health.node_status import NodeStatus, read_status
from gpumond.model.checkup import Checkup
from gpumond.model.errors import UserError
from gpumond.sources.nvml.worker import START_TIMEOUT

T = TypeVar("T")

UNIT = "gpumond.service"
WAIT_SECONDS = START_TIMEOUT + 5  # by then a driver that has not started counts as hung
SYSTEMCTL_SECONDS = 10.0


def examine_service() -> Iterator[Checkup]:
    """Says nothing where there is no systemd, or the unit is not installed or is masked."""
    unit = _wait_out(_unit, lambda unit: unit.get("SubState", "").startswith("start"))
    if unit.get("LoadState") in (None, "not-found", "masked"):
        return
    if unit["ActiveState"] in ("active", "reloading", "refreshing"):
        yield Checkup("ok", "service", f"{UNIT} runs")
    else:
        text = f"{UNIT} is installed and not running: {unit['ActiveState']} ({unit['SubState']})"
        fix = "See why with `journalctl -u gpumond`, then run `systemctl enable --now gpumond`."
        yield Checkup("FAIL", "service", text, fix)


def started_status(config: Config) -> NodeStatus:
    return _wait_out(lambda: read_status(config, WAIT_SECONDS), _is_starting)


def _is_starting(node: NodeStatus) -> bool:
    if node.via == "driver" or not node.status or node.status["paused_until"] is not None:
        return False
    if not node.status["nvml"]["up"]:
        return node.status["nvml"]["problem"] is None
    return any(gpu["read_at"] is None and not gpu["fault"] for gpu in node.status["gpus"])


def _unit() -> dict[str, str]:
    command = ["systemctl", "show", "--property=LoadState,ActiveState,SubState", UNIT]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=SYSTEMCTL_SECONDS)
    except FileNotFoundError:
        return {}
    except subprocess.TimeoutExpired:
        raise UserError(f"`systemctl show {UNIT}` does not answer") from None
    return dict(line.partition("=")[::2] for line in shown.stdout.splitlines())


def _wait_out(look: Callable[[], T], is_starting: Callable[[T], bool]) -> T:
    deadline = time.monotonic() + WAIT_SECONDS
    while is_starting(seen := look()) and time.monotonic() < deadline:
        time.sleep(0.25)
    return seen
