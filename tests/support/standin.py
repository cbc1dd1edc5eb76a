"""Builds the stand-in libnvidia-ml.so.1, and steers it while a daemon runs.

nvml = StandIn(tmp_path, gpus=2, links=0)   # keywords go to every GPU; see GPU_DEFAULTS
subprocess.run([...], env=nvml.env)
nvml.set(1, utilization=100, power_mw=130_000, pids=[1234])
nvml.set(0, hangs=1)                        # or crashes=1, error=GPU_LOST, xid=79, xids=1
nvml.set(DRIVER, error=DRIVER_NOT_LOADED)
"""

import ctypes
import hashlib
import mmap
import os
import subprocess
import tempfile
import time
from pathlib import Path

DRIVER = -1
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_LOST, VERSION_MISMATCH, UNKNOWN = 4, 9, 15, 18, 999
RESET_REQUIRED, NOT_SUPPORTED = 16, 3
UNSUPPORTED = -1
SXM, PCIE, HBM3 = 1, 2, 3  # for `name`: H100-SXM5-80GB, H100 PCIe, H100 80GB HBM3 (also SXM)
MOST_GPUS, MOST_PROCESSES = 80, 7

GPU_DEFAULTS = {
    "utilization": 97,
    "memory_activity": 55,
    "sm_activity": 88,
    "encoder": 4,
    "decoder": 5,
    "power_mw": 571_500,
    "limit_mw": 700_000,
    "default_limit_mw": 700_000,
    "energy_mj": 123_456_789,
    "memory_mib": 40960,
    "sm_mhz": 1980,
    "temperature": 61,
    "links": 18,
    "link_kib": 1000,
    "ecc_corrected": 3,
    "pcie_generation": 5,
    "pcie_max_generation": 5,
    "pcie_gpu_max_generation": 5,
    "pcie_lanes": 16,
    "pcie_max_lanes": 16,
    "serial": 1650000000000,  # the GPU's index is added
}
# The rest start at zero. links_down and links_asleep are masks; calls, polls and starts count.
# An XID waits for a watcher, unless drops_xids has it lost, as a real driver does.
SLOTS = [
    *GPU_DEFAULTS,
    *("opens_nodes", "effective_ber"),
    "uuid_offset",  # tells apart the GPUs of several nodes
    "graphics_activity",  # at zero, it is the SM activity
    *("minor", "bad_name", "absent", "clock_reasons", "mig_instances", "gpus"),
    *("ecc_uncorrected", "remap_pending", "remap_failed", "recovery_action", "xid", "xids"),
    *("nvlink5", "links_down", "links_asleep", "link_kib_a_second", "link_errors"),
    *("name", "fabric_state", "fabric_status", "fabric_health_mask", "ecc_corrected_a_second"),
    *("compute_instances", "register_error", "wait_error", "drops_xids", "changes"),
    *("hangs", "crashes", "error", "delay_us", "calls", "polls", "starts", "pids"),
]
ROW = len(SLOTS) - 1 + MOST_PROCESSES


def uuid(index):
    return f"GPU-00000000-0000-0000-0000-{index:012}"


def build(old_driver):
    """The library's folder, which any user may read."""
    source = Path(__file__).with_suffix(".c")
    names = ", ".join(SLOTS).upper()
    header = f"{'#define OLD_DRIVER' * old_driver}\nenum {{ {names}, SLOTS = {ROW} }};\n"
    header += f"enum {{ MOST_GPUS = {MOST_GPUS}, MOST_PROCESSES = {MOST_PROCESSES} }};\n"
    digest = hashlib.sha256(source.read_bytes() + header.encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"gpumond-standin-{os.getuid()}-{digest}")
    library = folder / "libnvidia-ml.so.1"
    if not library.exists():
        folder.mkdir(mode=0o755, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "slots.h").write_text(header)
            draft = Path(scratch, library.name)
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-I", scratch, "-o", draft, source], check=True
            )
            draft.replace(library)
    return folder


class StandIn:
    def __init__(self, folder, gpus=2, old_driver=False, **readings):
        path = Path(folder, "standin.state")
        path.write_bytes(bytes(8 * ROW * (MOST_GPUS + 1)))
        path.chmod(0o666)
        with path.open("r+b") as file:
            self._table = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.variables = {"LD_LIBRARY_PATH": str(build(old_driver)), "STANDIN_STATE": str(path)}
        self.set(DRIVER, gpus=gpus)
        for index in range(gpus):
            self.set(index, **{**GPU_DEFAULTS, "minor": index, **readings})

    @classmethod
    def attach(cls, path):
        """Steers a stand-in that another process has made."""
        nvml = cls.__new__(cls)
        with Path(path).open("r+b") as file:
            nvml._table = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        return nvml

    @property
    def env(self):
        return {**os.environ, **self.variables}

    def set(self, index, pids=None, **slots):
        for name, value in slots.items():
            self._table[self._place(index, name)] = value
        if pids is not None:
            for position, pid in enumerate([*pids, *[0] * MOST_PROCESSES][:MOST_PROCESSES]):
                self._table[self._place(index, "pids") + position] = pid
        self._wake_waiters()
        if slots.get("xids") and self.get(DRIVER, "starts"):
            self._await_xids(index)

    def _wake_waiters(self):
        place = self._place(DRIVER, "changes")
        self._table[place] += 1
        word = ctypes.c_int.from_buffer(self._table, 8 * place)
        futex, wake = {"x86_64": 202, "aarch64": 98}[os.uname().machine], 1
        ctypes.CDLL(None).syscall(futex, ctypes.byref(word), wake, 2**31 - 1)

    def _await_xids(self, index):
        """Gives the child's thread the time to send them, so that the next tick has them."""
        deadline = time.monotonic() + 0.5
        while self.get(index, "xids") and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(0.05)

    def get(self, index, name):
        return self._table[self._place(index, name)]

    @staticmethod
    def _place(index, name):
        return (index + 1) * ROW + SLOTS.index(name)
