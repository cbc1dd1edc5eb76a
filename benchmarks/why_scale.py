"""What `gpumond why` sends, and how long it takes to judge, for a simulated job of 1,024 ranks.

Each rank has 8 loader workers, and is at a different line of a deep model in every sample.
"""

import gc
import json
import random
import time

from gpumond.analysis.why import Answer
from gpumond.model.rank import Call, NodeSamples, RankSample, Round, TaskSample
from gpumond.stacks import wire
from gpumond.stacks.node import ENOUGH_STACKS, EVERY_SECONDS, LOADERS_EVERY, SECONDS
from gpumond.views.why.document import document
from gpumond.views.why.screen import screen

NODES, RANKS, LOADERS, DEPTH = 128, 8, 8, 60
TORCH = "/home/user/venv/lib/python3.12/site-packages/torch"
OUTER = tuple(Call("_call_impl", f"{TORCH}/nn/modules/module.py", line) for line in range(DEPTH))
IDLE = (Call("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 1), *OUTER[:20])


def look(node, chance):
    def sample(rank, number):
        stacked, pid = number < ENOUGH_STACKS, 100 * (rank % RANKS + 1)
        stack = (Call("forward", "/home/user/model.py", chance.randrange(2000)), *OUTER)
        idle = IDLE if stacked and number % LOADERS_EVERY == 0 else None
        used = number * EVERY_SECONDS
        main = TaskSample(
            pid, "running", used, chance.random() / 1e4, stack=stack * stacked or None
        )
        loaders = (
            TaskSample(pid + 1 + n, "sleeping", 1.0, 0.0, True, idle) for n in range(LOADERS)
        )
        return RankSample(main, tuple(loaders), rank, cpus=tuple(range(128)))

    ranks = range(node * RANKS, (node + 1) * RANKS)
    numbers = range(round(SECONDS / EVERY_SECONDS))
    rounds = (Round(n * EVERY_SECONDS, tuple(sample(r, n) for r in ranks)) for n in numbers)
    return NodeSamples(f"gpu{node:03}", tuple(rounds))


def main():
    gc.disable()  # as the command does
    chance = random.Random(1)
    sent = [line for node in range(NODES) for line in wire.lines(look(node, chance))]
    print(f"each node sends {sum(map(len, sent)) / NODES / 1024:.0f} KiB")
    receiver, began = wire.Receiver(), time.process_time()
    for line in sent:
        receiver.take(line)
    read = time.process_time()
    found = Answer("1", list(receiver.received.values()))
    text, judged = screen(found), time.process_time()
    print(f"reading {read - began:.1f} s, judging {judged - read:.1f} s of CPU")
    print(f"{len(json.dumps(document(found))) / 2**20:.0f} MiB of JSON\n\n{text}")


if __name__ == "__main__":
    main()
