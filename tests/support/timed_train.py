"""One rank of a job that times its own phases. Rank 0 alone writes checkpoints.

It trains until the file `finish` appears in the folder that it is given.
"""

import json
import os
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
log = (FOLDER / f"phases{RANK}").open("w", buffering=1)


@contextmanager
def timed(phase):
    start = time.time()
    yield
    print(json.dumps([phase, start, time.time()]), file=log)


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(random.uniform(0.02, 0.1))  # the slow read
            yield torch.ones(64, 256)


class SlowDisk:
    def write(self, data):
        time.sleep(len(data) / 1e7)

    def flush(self):
        pass


dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())
batches = iter(torch.utils.data.DataLoader(Samples(), batch_size=None))
over = torch.zeros(1)
while not over:
    with timed("data"):
        batch = next(batches)
    with timed("forward"):
        loss = model(batch).sum()
    with timed("backward"):
        loss.backward()
    with timed("optimizer"):
        optimizer.step()
    if RANK == 0:
        with timed("checkpoint"):
            torch.save(model.state_dict(), SlowDisk())
    with timed("other"):
        time.sleep(0.02)
    over += (FOLDER / "finish").exists()
    with timed("collective"):
        dist.all_reduce(over)
dist.destroy_process_group()
