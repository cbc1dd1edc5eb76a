"""Two NCCL ranks on one GPU: torchrun --nproc-per-node 2 ranks.py FOLDER

The file FOLDER/order says what to do next: `train`, `loop` (all-reduces and nothing else) or `hang`
(an all-reduce that rank 1 joins only once the order changes). FOLDER/doing says what has begun.
Rank 1 does nothing but join collectives, so the GPU's readings are those of rank 0.
"""

import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

DEVICE = "cuda"
BLOCKS = 16  # of NCCL's kernel, each of which polls host memory while it waits
BUCKET, WHOLE_MODEL = 2**21, 2**26  # floats
FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def connect():
    """NCCL refuses two ranks on one GPU unless they claim two hosts; they then use sockets."""
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", timeout=datetime.timedelta(minutes=20))
    side = dist.new_group(backend="gloo")
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = BLOCKS
    return side, dist.new_group(pg_options=options)


def trainer():
    """GPT-2 medium, with random weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16))
        tokens = torch.randint(0, 30000, (16, 1024))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def order():
    return (FOLDER / "order").read_text()


def lead(side, all_reduce):
    def together(size, late=False):
        dist.send(torch.tensor([size, int(late)]), 1, group=side)
        all_reduce(size)

    together(BUCKET)  # the ranks connect in their first collective
    step, doing = trainer(), None
    step()
    while True:
        if (wanted := order()) != doing:
            (FOLDER / "doing").write_text(doing := wanted)
        if doing == "train":
            step()
        together(WHOLE_MODEL if doing == "loop" else BUCKET, late=doing == "hang")


def follow(side, all_reduce):
    message = torch.zeros(2, dtype=torch.int64)
    while True:
        dist.recv(message, 0, group=side)
        size, late = message.tolist()
        while late and order() == "hang":
            time.sleep(0.1)
        all_reduce(size)


def main():
    side, group = connect()
    data = torch.zeros(WHOLE_MODEL, device=DEVICE)

    def all_reduce(size):
        dist.all_reduce(data[:size], group=group)
        torch.cuda.synchronize()

    (follow if RANK else lead)(side, all_reduce)


if __name__ == "__main__":
    main()
