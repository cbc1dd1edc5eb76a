"""Small logs to read, and what was read from them."""

import time
from typing import NamedTuple

from gpumond.history.options import LogOptions, Remarks
from gpumond.history.reader import read_log
from gpumond.model.snapshot import each_poll

START = 1784019600  # 2026-07-14 09:00:00 UTC
HEADER = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], power.draw [W], "
    "power.limit [W], memory.used [MiB]"
)
WORKING, SPINNING, ASLEEP = (100, 55, 680), (100, 0, 125), (0, 0, 115)


def smi_lines(reading, gpus=2, seconds=10, step=1, start=START):
    """As nvidia-smi -l writes them. `reading` gives utilization, memory activity and watts."""
    yield HEADER + "\n"
    for t in range(0, seconds, step):
        stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.localtime(start + t))
        for gpu in range(gpus):
            util, memory, watts = reading(gpu, t)
            yield (
                f"{stamp}.{gpu * 3:03}, {gpu}, NVIDIA H200, {util} %, {memory} %, {watts:.2f} W, "
                "700.00 W, 70123 MiB\n"
            )


def smi_log(reading=lambda gpu, t: (90 + gpu, t % 100, 600.25 + t), **shape):
    return "".join(smi_lines(reading, **shape))


def hang(gpu, t):
    """After four minutes GPU 1 falls asleep, and the others wait for it."""
    return WORKING if t < 240 else ASLEEP if gpu == 1 else SPINNING


class Read(NamedTuple):
    origin: object
    frames: list
    notes: list

    @property
    def times(self):
        return [frame.time for frame in self.frames]

    def column(self, name, index=0):
        gpus = (gpu for frame in self.frames for gpu in frame.gpus if gpu.card.index == index)
        return [gpu.values.get(name) for gpu in gpus]


def read(folder, content, **options):
    path = folder / "gpu.log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    remarks = Remarks()
    origin, frames = read_log(str(path), LogOptions(**options), remarks)
    return Read(origin, list(each_poll(frames)), remarks.notes())
