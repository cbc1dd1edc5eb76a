"""Where a Python stack is: the user's own line, and what it does there."""

import re
from functools import lru_cache
from itertools import takewhile
from typing import Literal, NamedTuple

from gpumond.model.rank import Call, Place, Stack

# `waiting` may be for other ranks, as in a backward pass. `loading` runs a data set's code.
# `idle` is at a queue: a rank waits there for a batch, and a loader for its next task.
Activity = Literal["collective", "waiting", "loading", "idle", "other"]
WAITS: tuple[Activity, ...] = "collective", "waiting"

_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_STANDARD = re.compile(r"^<(?!string>|stdin>|ipython)|/lib(?:64)?/python[0-9.]+t?/")
# Where the user's code is itself installed, it is whatever is not one of these.
_FRAMEWORKS = re.compile(
    r"-packages/(?:torch\w*|triton|numpy|scipy|pandas|pyarrow|PIL|cv2|h5py|fsspec|s3fs|boto\w*"
    r"|urllib3|requests|tqdm|wandb|tensorboard\w*|jax\w*|tensorflow|cupy\w*|mpi4py|deepspeed"
    r"|accelerate|\w*lightning\w*|datasets|typing_extensions|click|typer|fire|hydra|ray)[/.]"
)
_ENTRY_POINT = re.compile(r"/bin/[^/.]+$")  # the script that pip writes for a command
_WRAPPERS = re.compile(
    r"_*(?:\w+_)?(?:wrapper|wrapped|inner|decorate|decorator)(?:_\w+)?|_(?:wrapped_)?call_impl|_fn|__call__"
)
_COLLECTIVES = re.compile(
    r"_?(?:all_?(?:reduce|gather|to_all)|reduce|broadcast|gather|scatter|(?:monitored_)?barrier)\w*"
)
_QUEUES = re.compile(r"/(?:queue|multiprocessing/(?:queues|connection))\.py$")
_WAITS = re.compile(r"backward|_engine_run_backward|synchronize|i?send|i?recv|wait")


class Spot(NamedTuple):
    own: Call | None
    callee: str | None
    activity: Activity

    def place(self, share: float, in_loader: bool) -> Place:
        return Place(self.own, self.callee, share, in_loader, self.activity == "collective")


def place_of(stack: Stack) -> Place:
    return spot_of(stack).place(1.0, False)


@lru_cache(maxsize=256)  # ranks in step have the same few stacks
def spot_of(stack: Stack) -> Spot:
    # Beyond its start, a forked worker still has the frames that its parent had at the fork.
    stack = tuple(takewhile(lambda call: not _starts_process(call), stack))
    depth = _own_depth(stack)
    inside = stack[:depth]
    called = (call.function for call in reversed(inside) if not _WRAPPERS.fullmatch(call.function))
    own = None if depth is None else stack[depth]
    return Spot(own, next(called, None), _activity(stack, inside))


def _starts_process(call: Call) -> bool:
    return call.function == "_bootstrap" and call.file.endswith("multiprocessing/process.py")


def _own_depth(stack: Stack) -> int | None:
    installed = None
    for depth, call in enumerate(stack):
        if _INSTALLED.search(call.file):
            if installed is None and not _FRAMEWORKS.search(call.file):
                installed = depth
        elif not _STANDARD.search(call.file) and "/torchinductor_" not in call.file:
            only_starts = _ENTRY_POINT.search(call.file) or call.file == "<string>"
            return installed if only_starts and installed is not None else depth
    return installed


def _activity(stack: Stack, inside: Stack) -> Activity:
    data = {call.function for call in stack if "torch/utils/data/" in call.file}
    if "fetch" in data:
        return "loading"
    if data & {"_worker_loop", "_get_data", "_try_get_data"}:
        return "idle"
    torch = [call for call in inside if "torch/" in call.file]
    distributed = [call for call in torch if "torch/distributed/" in call.file]
    if any(_COLLECTIVES.fullmatch(call.function) for call in distributed):
        return "collective"
    if any(_WAITS.fullmatch(call.function) or "nn/parallel/" in call.file for call in torch[:1]):
        return "waiting"
    at_queue = any(
        call.function in ("get", "put", "recv") and _QUEUES.search(call.file) for call in inside
    )
    return "idle" if at_queue else "other"
