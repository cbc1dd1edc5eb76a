"""One rank of the job in `torchjob`. A comment `planted:` marks the line of each cause."""

import contextlib
import fcntl
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
STEP_SECONDS = 0.06  # stands for the GPU's work
DECODE_SECONDS = 0.008  # of CPU for a batch, in every loader
DELAY_SECONDS = 0.2
ALL_CPUS = os.sched_getaffinity(0)
# Threads that hash without the GIL, until their input ends.
HOGS = """
import hashlib, os, threading
for _ in range(15):
    threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 10**9)).start()
os.read(0, 1)
os._exit(0)
"""
hogs = []
CACHE_LOCK = threading.Lock()


def cause():
    return (FOLDER / "cause").read_text() if RANK == 2 else "healthy"


def read_sample():
    storage = os.open(FOLDER / "storage", os.O_RDWR)
    os.read(storage, 4096)  # planted: storage
    os.close(storage)


def decode(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass  # planted: short_of_cpu busy_loader  # noqa: E701  # fmt: skip


def crowd(wanted):
    """Pins the loader to a core that is full. The kernel may share a core out by sessions, so the
    hogs start here, in the loader's."""
    if wanted and not hogs:
        os.sched_setaffinity(0, {max(ALL_CPUS)})
        hogs.append(subprocess.Popen([sys.executable, "-IS", "-c", HOGS], stdin=subprocess.PIPE))
    elif hogs and not wanted:
        hogs.pop().communicate()
        os.sched_setaffinity(0, ALL_CPUS)


def when_over(planted, release):
    def watch():
        while cause() == planted:
            time.sleep(0.1)
        release()

    threading.Thread(target=watch, daemon=True).start()


def read_cache():
    CACHE_LOCK.acquire()
    when_over("loader_lock", CACHE_LOCK.release)
    with CACHE_LOCK:  # planted: loader_lock
        pass


def lock_file():
    holder = (FOLDER / "lock").open("w")
    fcntl.flock(holder, fcntl.LOCK_EX)
    when_over("flock", holder.close)
    with (FOLDER / "lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # planted: flock


def download():
    server = socket.create_server(("127.0.0.1", 0))  # it never answers
    when_over("download", server.close)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        without_proxy.open(f"http://127.0.0.1:{server.getsockname()[1]}", None, 600)  # planted: download  # noqa: E501  # fmt: skip


def prefetched(loader):
    def prefetch():
        for batch in loader:
            if cause() == "prefetch":
                time.sleep(DELAY_SECONDS + STEP_SECONDS)  # planted: prefetch
            batches.put(batch)

    def heartbeat():
        while True:
            time.sleep(60)

    batches = queue.Queue(2)
    for work in heartbeat, prefetch:
        threading.Thread(target=work, daemon=True).start()
    while True:
        yield batches.get()


def fail(planted):
    if planted == "main_ended":
        records = queue.Queue()
        threading.Thread(target=lambda: logging.warning(records.get())).start()
    raise ValueError("the loss is not finite")


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        planted = cause()
        crowd(planted == "short_of_cpu")
        if planted == "storage":
            read_sample()
        if planted == "loader_lock":
            read_cache()
        decode(DELAY_SECONDS if planted == "busy_loader" else DECODE_SECONDS)
        return torch.ones(8)


def log_metrics():
    time.sleep(DELAY_SECONDS)  # planted: slow_logging


IN_STEP = {"slow_logging": log_metrics, "flock": lock_file, "download": download}


def train(steps):
    model = torch.nn.Linear(8, 8)
    start = os.environ.get("TORCHJOB_START", "fork")
    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context=start)
    batches = prefetched(loader) if os.environ.get("TORCHJOB_PREFETCH") else loader
    for step, batch in enumerate(batches):
        loss = model(batch).sum()
        loss.backward()
        time.sleep(STEP_SECONDS)
        planted = cause()
        if planted in IN_STEP:
            IN_STEP[planted]()
        if planted in ("raised", "main_ended"):
            fail(planted)
        if planted == "out_of_batches":
            return
        if planted == "mismatch":
            dist.barrier()  # planted: mismatch
        over = torch.tensor([float(step >= steps or (FOLDER / "finish").exists())])
        dist.all_reduce(over)  # planted: waiting
        if step == 0:
            (FOLDER / f"new{RANK}").write_text(str(os.getpid()))
            (FOLDER / f"new{RANK}").rename(FOLDER / f"pid{RANK}")
        if over:
            return


if __name__ == "__main__":
    dist.init_process_group("gloo")
    try:
        train(float(os.environ.get("TORCHJOB_STEPS", "inf")))
    finally:
        if cause() in ("raised", "out_of_batches"):
            dist.barrier()  # planted: raised out_of_batches
    dist.destroy_process_group()
