"""Builds a libnvidia-ml.so.1 that plays recorded GPUs in real time, from replay.c."""

import os
import struct
import subprocess
import time
from pathlib import Path

from tests.support.truth import HZ

LEVELS = "util_gpu", "util_mem", "power_w", "mem_used_mib", "sm_mhz", "temp_c", "clock_reasons"
GPM = (
    *("graphics", "sm_active", "sm_occupancy", "tensor", "dram", "pcie_tx_mibps", "pcie_rx_mibps"),
    *("integer", "fp64", "fp32", "fp16"),
)


def environment(folder, gpus, pid, without=""):
    """The GPUs play their ticks from now on, and `pid` is their process."""
    folder.mkdir()
    source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    files, tables = [folder / f"gpu{n}" for n in range(len(gpus))], list(map(_packed, gpus))
    for file, ticks, table in zip(files, gpus, tables, strict=True):
        file.write_bytes(struct.pack("3d", time.time(), pid, len(ticks)) + table)
    return os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "REPLAY_FILES": ":".join(map(str, files)),
        "REPLAY_WITHOUT": without,
    }


def _packed(ticks):
    """Energy and GPM's metrics are running sums."""
    sums, rows = [0.0] * (1 + len(GPM)), []
    for watts, row in ticks:
        more = watts / HZ, *(row[f"gpm_{name}"] for name in GPM)
        sums = [a + b for a, b in zip(sums, more, strict=True)]
        rows.append(struct.pack("20d", watts, *(row[name] for name in LEVELS), *sums))
    return b"".join(rows)
