"""A job with no torchrun, whose last rank hangs: launched_train.py lightning|spawn|single FOLDER

Each rank writes its pid to FOLDER/pidRANK in its first step.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

KIND, FOLDER = sys.argv[1], Path(sys.argv[2])
RANKS = {"lightning": 2, "spawn": 3, "single": 1}[KIND]


def step(rank):
    (FOLDER / f"draft{rank}").write_text(str(os.getpid()))
    (FOLDER / f"draft{rank}").rename(FOLDER / f"pid{rank}")
    if rank == RANKS - 1:
        time.sleep(600)  # the late line


def spawned(rank):
    dist.init_process_group("gloo", rank=rank, world_size=RANKS)
    step(rank)
    dist.barrier()


def fit():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            step(self.global_rank)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, strategy="ddp", barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4)))


if __name__ == "__main__":
    if KIND == "lightning":
        fit()
    elif KIND == "spawn":
        torch.multiprocessing.spawn(spawned, nprocs=RANKS)
    else:
        step(0)
