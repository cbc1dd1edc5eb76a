"""The daemon beside real NCCL collectives, on the first GPU, which nothing else may be using.

The readings are kept in the test's folder as readings.csv, which `gpumond analyze` replays.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, free_port, wait_for

pytestmark = pytest.mark.gpu

RANKS = Path(__file__).with_name("ranks.py")
HANG_AFTER, TRAIN_SECONDS, LOOP_SECONDS = 30, 35, 70
# The traffic of the loop shows until it is next read, which takes a minute on some cards.
RAISED_WITHIN = HANG_AFTER + 70
ENDED_WITHIN = 30  # sooner than --detect.clear-after, so that it is the work that ends it
COLUMNS = {
    "util_ratio": "utilization_ratio",
    "mem_util_ratio": "memory_activity_ratio",
    "power": "power_watts",
    "limit": "power_limit_watts",
    "mem_used_bytes": "memory_used_bytes",
    "sm_active": "sm_activity_ratio",
    "tensor_active": "tensor_activity_ratio",
    "dram_active": "dram_activity_ratio",
    "pcie_tx_bytes_s": "pcie_transmit_bytes_per_second",
    "pcie_rx_bytes_s": "pcie_receive_bytes_per_second",
}


class Ranks:
    def __init__(self, folder):
        self._folder, self._log = folder, folder / "ranks.log"
        self._write("train")
        (folder / "doing").touch()
        port = free_port()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", RANKS, folder]
        env = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "HF_HUB_OFFLINE": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def do(self, order, within=15):
        self._write(order)
        wait_for(lambda: self.doing() == order, within)

    def doing(self):
        assert self._process.poll() is None, "the ranks have exited"
        return (self._folder / "doing").read_text()

    def stop(self):
        """Gives what they printed."""
        self._process.terminate()  # torchrun passes it on, and kills ranks that last 30 s more
        self._process.wait(45)
        return self._log.read_text()

    def _write(self, order):
        (self._folder / "draft").write_text(order)
        (self._folder / "draft").replace(self._folder / "order")


@pytest.fixture
def ranks(tmp_path):
    ranks = Ranks(tmp_path)
    yield ranks
    if "Traceback" in (output := ranks.stop().partition("death signal")[0]):
        print(output[:4000])


class Watch:
    """Keeps the daemon's status, about once a second, under the name of each phase."""

    def __init__(self, daemon, ranks):
        self._daemon, self._ranks, self.phases = daemon, ranks, {}

    def __call__(self, phase, order, seconds, until=lambda status: False):
        """The seconds until the condition held, or None."""
        self._ranks.do(order)
        start, looks = time.monotonic(), self.phases.setdefault(phase, [])
        while (spent := time.monotonic() - start) < seconds:
            assert self._ranks.doing() == order
            looks.append(self._daemon.status())
            if until(looks[-1]):
                return round(spent)
            time.sleep(1)
        return None

    def findings(self, phase):
        return {f["kind"]: f["evidence"] for look in self.phases[phase] for f in look["findings"]}

    def median(self, phase, name):
        readings = (look["gpus"][0]["readings"] for look in self.phases[phase] if look["gpus"])
        return statistics.median(values[name] for values in readings if name in values)

    def table(self):
        rows = {"": ["timestamp", "index", "phase", *COLUMNS, "state", "findings"]}
        for phase, looks in self.phases.items():
            for look in (one for one in looks if one["gpus"]):
                gpu = look["gpus"][0]
                values = (gpu["readings"].get(name) for name in COLUMNS.values())
                cells = ("" if value is None else f"{value:.3g}" for value in values)
                kinds = " ".join(finding["kind"] for finding in look["findings"])
                stamp = f"{gpu['read_at'] or look['time']:.1f}"
                rows[stamp] = [stamp, "0", phase, *cells, gpu["state"], kinds]
        return [",".join(row) for row in rows.values()]


def hangs(status):
    return [finding for finding in status["findings"] if finding["kind"] == "hang"]


def test_an_all_reduce_that_one_rank_never_joins_is_a_hang_until_it_does(tmp_path, ranks):
    ranks.do("train", within=120)
    with Daemon(tmp_path, "--detect.hang-after", f"{HANG_AFTER}s") as daemon:
        watch = Watch(daemon, ranks)
        try:
            # All phases run before any is judged, so that one failure does not hide the next.
            watch("train", "train", TRAIN_SECONDS)
            watch("loop", "loop", LOOP_SECONDS)
            raised = watch("hang", "hang", RAISED_WITHIN, until=hangs)
            exported = daemon.samples("gpumond_finding", kind="hang")
            print(daemon.command("status").stdout)
            print(json.dumps(hangs(watch.phases["hang"][-1]), indent=2))
            ended = watch("joined", "train", ENDED_WITHIN, until=lambda status: not hangs(status))
            print(f"hang-after {HANG_AFTER} s: raised after {raised} s, ended after {ended} s")
            check(watch, raised, exported, ended)
        except BaseException:
            header, *rows = watch.table()
            print(header, *rows[::2], sep="\n")
            for phase, looks in watch.phases.items():
                print(phase, [(look["unchecked"], look["failing_checks"]) for look in looks[-1:]])
            raise
        finally:
            (tmp_path / "readings.csv").write_text("\n".join([*watch.table(), ""]))


def check(watch, raised, exported, ended):
    for phase in "train", "loop", "hang":
        busy, watts = watch.median(phase, "utilization_ratio"), watch.median(phase, "power_watts")
        print(f"{phase}: {busy:.0%} busy at {watts:.0f} W, findings {watch.findings(phase)}")
        assert busy > 0.9, f"the ranks did not keep the GPU busy in {phase}"
    assert not watch.findings("train"), "a false alarm in training"
    assert not watch.findings("loop"), "a false alarm in the loop of all-reduces"
    assert raised is not None, f"no hang within {RAISED_WITHIN} s"
    assert raised >= HANG_AFTER - 10, "the loop was counted as part of the hang"
    assert [finding["gpus"] for finding in hangs(watch.phases["hang"][-1])] == [[0]]
    assert exported, "the hang is not in the metrics"
    assert ended is not None, f"the hang lasted {ENDED_WITHIN} s after the rank had joined"
