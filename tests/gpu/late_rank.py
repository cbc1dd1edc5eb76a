"""Two NCCL ranks on one GPU that hang: torchrun --nproc-per-node 2 late_rank.py FOLDER DEVICE

Each rank writes its parent's pid and its own to FOLDER/RANK just before the hang.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER, DEVICE, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])


def write_checkpoint():
    time.sleep(300)  # the late line


def main():
    # NCCL refuses two ranks on one GPU unless they claim two hosts; they then use sockets.
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    data = torch.zeros(2**21, device=DEVICE)
    dist.all_reduce(data)  # the ranks connect in their first collective
    data[0].item()
    (FOLDER / f"draft{RANK}").write_text(f"{os.getppid()} {os.getpid()}")
    (FOLDER / f"draft{RANK}").replace(FOLDER / str(RANK))
    if RANK == 1:
        write_checkpoint()
    dist.all_reduce(data), data[0].item()  # the waiting line


if __name__ == "__main__":
    main()
