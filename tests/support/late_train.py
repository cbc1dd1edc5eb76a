"""Four real ranks over gloo, late in the way that the second argument names, for `FollowedJob`.

Importing a framework takes long, so the ranks are forked after that. They note in FOLDER/doing what
their GPUs would be doing. A comment `planted:` marks the lines that gpumond should give.
"""

import ctypes
import functools
import gc
import itertools
import mmap
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER, KIND = Path(sys.argv[1]), sys.argv[2]
IDLE, WORKING, WAITING = range(3)
RANKS, STEP_SECONDS, SAVE_AT = 4, 0.1, int(sys.argv[3])
EVALUATIONS, STEPS_BETWEEN, EVALUATION_SECONDS = 6, 50, 2.5
if KIND == "trainer":
    from transformers import Trainer, TrainingArguments
elif KIND == "lightning":
    import lightning


def note(what):
    doing[rank] = what


def mark(name):
    (FOLDER / f"new{rank}").write_text(str(os.getpid()))
    (FOLDER / f"new{rank}").rename(FOLDER / f"{name}{rank}")


def forward(seconds=STEP_SECONDS):
    note(WORKING)
    time.sleep(seconds)  # planted: lengths
    note(IDLE)


def evaluate():
    """It runs the same model as a training step, so only an outer frame tells them apart."""
    forward(EVALUATION_SECONDS)  # planted: evaluation


def collect_garbage():
    """For a set time, as with a larger heap. One pass is too short to show on a fast machine."""
    until = time.monotonic() + 2 * STEP_SECONDS
    while time.monotonic() < until:
        gc.collect()  # planted: garbage


def get_stuck():
    if rank == 3:
        note(WAITING)
        while True: pass  # as in loss.item() under NCCL  # noqa: E701  # fmt: skip
    time.sleep(600)  # planted: stuck


def plain():
    for step in itertools.count(1):
        if KIND == "computing":
            torch.ones(1200, 1200) @ torch.ones(1200, 1200)
        elif KIND == "communicating":
            dist.all_reduce(torch.ones(2**22))
        else:
            forward(random.choice([0.1, 0.1, 0.1, 0.5]) if KIND == "lengths" else STEP_SECONDS)
        if KIND == "garbage" and random.Random(step).randrange(RANKS) == rank:
            collect_garbage()
        if KIND == "evaluation" and rank == 0 and step % STEPS_BETWEEN == 0:
            evaluate()
        if KIND == "stuck" and step == SAVE_AT:
            get_stuck()
        is_last = KIND == "evaluation" and step > (EVALUATIONS + 0.5) * STEPS_BETWEEN
        over = torch.tensor([float(is_last or (FOLDER / "finish").exists())])
        note(WAITING)
        dist.all_reduce(over)
        if over:
            return


class Unwritable:
    """Pickling it blocks as a write to a dead file server does, with no frame of ours."""

    __reduce_ex__ = staticmethod(functools.partial(os.read, os.pipe()[0]))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(8, 1), 0

    def forward(self, x):
        forward()
        self.steps += 1
        if self.steps >= SAVE_AT:
            self.optimizer.param_groups[0]["extra"] = Unwritable()
            note(WAITING if rank else IDLE)
        return {"loss": self.layer(x).sum()}

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)
        return self.optimizer


DATA = [{"x": torch.ones(8)}] * 10**6


def with_trainer():
    model = Model()
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(str(FOLDER / "out"), save_steps=SAVE_AT, **options)
    optimizers = model.configure_optimizers(), None
    trainer = Trainer(model, arguments, train_dataset=DATA, optimizers=optimizers)
    trainer.train()  # planted: trainer


def with_lightning():
    class Module(Model, lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / "out", every_n_train_steps=SAVE_AT)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=RANKS, max_epochs=1, callbacks=[saver], **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA))  # planted: lightning


def become_rank():
    """/proc shows only the environment of the start, so RANK overwrites a placeholder in that."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(b"_ANK") - 5, f"RANK={rank}".encode(), 6)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    os.environ["TORCHELASTIC_RUN_ID"] = "late"
    random.seed(rank)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=RANKS)
    mark("pid")


with (FOLDER / "doing").open("r+b") as file:
    doing = mmap.mmap(file.fileno(), 0)
for rank in range(RANKS):  # noqa: B007 - the functions above read it
    if not os.fork():
        become_rank()
        {"trainer": with_trainer, "lightning": with_lightning}.get(KIND, plain)()
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(RANKS)]))  # noqa: C419 - it waits for all
