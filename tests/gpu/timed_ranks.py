"""Real work and real NCCL waits on one GPU, with each step's true times.

    torchrun --nproc-per-node 2 timed_ranks.py STEPS.csv WORKLOAD,... PHASE=SECONDS...

Rank 0 works. Rank 1 only joins each all-reduce, as late as it is told, so the GPU's readings are
those of rank 0. Each row has a step's start and end, its seconds inside collectives and asleep on
the host, and PyTorch's count of its FLOPs.
"""

import datetime
import os
import random
import sys
import time
from pathlib import Path

import timed_work
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

RANK = int(os.environ["RANK"])
BLOCKS = 8, 16, 24, 32  # of NCCL's kernel; each workload takes the next
# By how much of the working time the other rank is late, and this one sleeps.
PHASES = {"waits-much": (1.2, 0), "healthy": (0, 0), "waits-little": (0.3, 0), "stalls": (0, 1)}


class Collectives:
    def __init__(self):
        # NCCL refuses two ranks on one GPU unless they claim two hosts; they then use sockets.
        os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", timeout=datetime.timedelta(minutes=5))
        self._side, self._groups = dist.new_group(backend="gloo"), []
        for blocks in BLOCKS:
            options = dist.ProcessGroupNCCL.Options()
            options.config.min_ctas = options.config.max_ctas = blocks
            self._groups.append(dist.new_group(pg_options=options))
        self._data = torch.zeros(2**18, device="cuda")

    def wait(self, group, late):
        """Returns the seconds that the all-reduce took."""
        self.tell(group, late)
        start = time.time()
        self._all_reduce(group)
        return time.time() - start

    def tell(self, group, late):
        dist.send(torch.tensor([group, late], dtype=torch.float64), 1, group=self._side)

    def follow(self):
        message = torch.zeros(2, dtype=torch.float64)
        while True:
            dist.recv(message, 0, group=self._side)
            group, late = message.tolist()
            if group < 0:
                return
            time.sleep(late)
            self._all_reduce(int(group))

    def _all_reduce(self, group):
        dist.all_reduce(self._data, group=self._groups[group % len(BLOCKS)])
        torch.cuda.synchronize()


def timed(work):
    start = time.time()
    work()
    torch.cuda.synchronize()
    return time.time() - start


def play(name, phases, wait, out):
    with torch.device("cuda"):
        work, parts = getattr(timed_work, name)(), timed_work.PARTS.get(name, 1)
    with FlopCounterMode(display=False) as counter:
        work()
    flop = counter.get_total_flops() * parts
    for _ in range(3):
        usual = timed(work)
        wait(0)
    for phase, seconds in phases:
        late, asleep = PHASES[phase]
        end = time.time() + float(seconds)
        while (start := time.time()) < end:
            waited, slept = 0, usual * parts * asleep * random.uniform(0.9, 1.1)
            time.sleep(slept)
            for _ in range(parts):
                timed(work)
                waited += wait(usual * late * random.uniform(0.9, 1.1))
            times = (f"{value:.4f}" for value in (start, time.time(), waited, slept))
            print(name, phase, *times, flop, sep=",", file=out, flush=True)


def main():
    path, names, *phases = sys.argv[1:]
    collectives = Collectives()
    if RANK:
        collectives.follow()
        return
    with Path(path).open("w") as out:
        print("workload,phase,start,end,waited_s,slept_s,flop", file=out)
        for group, name in enumerate(names.split(","), 1):
            plan = [phase.split("=") for phase in phases]
            try:
                play(name, plan, lambda late, group=group: collectives.wait(group, late), out)
            except (RuntimeError, AssertionError, TypeError) as error:  # the rest still count
                print(f"{name} failed: {error!r}", file=sys.stderr)
            torch.cuda.empty_cache()
    collectives.tell(-1, 0)


if __name__ == "__main__":
    main()
    os._exit(0)  # NCCL's own shutdown can wait for minutes
