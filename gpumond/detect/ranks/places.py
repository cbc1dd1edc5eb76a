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
# What a stack shows a thread to wait for. At `exit`, the program's own code has ended.
Wait = Literal["lock", "network", "thread", "exit"]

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
    r"|destroy_process_group"
)
_QUEUES = re.compile(r"/(?:queue|multiprocessing/(?:queues|connection))\.py$")
_WAITS = re.compile(r"backward|_engine_run_backward|synchronize|i?send|i?recv|wait")
# Each is matched with FILE:FUNCTION of the library calls at the inner end of a stack.
_WAITS_FOR: dict[Wait, re.Pattern[str]] = {
    "exit": re.compile(
        r"/(?:threading\.py:_shutdown|multiprocessing/util\.py:_exit_function"
        r"|logging/__init__\.py:shutdown)$"
    ),
    "lock": re.compile(
        r"/(?:filelock|portalocker|fasteners)/|/torch/utils/file_baton\.py:wait$"
        r"|/(?:multiprocessing/synchronize|threading)\.py:(?:acquire|__enter__)$"
    ),
    "network": re.compile(
        r"/python[0-9.]+t?/(?:socket|ssl|http/client)\.py:|/(?:urllib3|httpcore)/|/fsspec/asyn\.py:"
    ),
    "thread": re.compile(r"/threading\.py:(?:wait|join)$"),
}

Line = tuple[Call | None, str | None]  # of the user's, and a function that runs inside it


class Spot(NamedTuple):
    own: Call | None
    callee: str | None
    activity: Activity
    path: tuple[str, ...] = ()  # the functions from `callee` inwards; see `parted`

    def place(self, share: float, in_loader: bool) -> Place:
        return Place(self.own, self.callee, share, in_loader, self.activity == "collective")


@lru_cache(maxsize=256)  # ranks in step have the same few stacks
def spot_of(stack: Stack) -> Spot:
    stack = since_start(stack)
    depth = _own_depth(stack)
    inside = stack[:depth]
    called = (call.function for call in reversed(inside) if not _WRAPPERS.fullmatch(call.function))
    own = None if depth is None else stack[depth]
    return Spot(own, next(called, None), _activity(stack, inside))


@lru_cache(maxsize=256)
def wait_of(stack: Stack) -> Wait | None:
    stack = since_start(stack)
    calls = [f"{call.file}:{call.function}" for call in stack[: _own_depth(stack)]]
    wait = next((wait for wait, sign in _WAITS_FOR.items() if any(map(sign.search, calls))), None)
    # With `pin_memory`, a DataLoader waits for its workers through a thread of its own.
    is_for_workers = wait == "thread" and any(call.endswith(":_try_get_data") for call in calls)
    return None if is_for_workers else wait


@lru_cache(maxsize=256)
def target_of(stack: Stack) -> str | None:
    """The user's function that a thread was started for. None if there is none, or it rests."""
    if spot_of(stack).activity == "idle" or wait_of(stack) == "thread":
        return None
    depth = _own_depth(outermost_first := stack[::-1])
    return None if depth is None else outermost_first[depth].function


def since_start(stack: Stack) -> Stack:
    """Beyond its start, a forked worker still has the frames that its parent had at the fork."""
    return tuple(takewhile(lambda call: not _starts_process(call), stack))


@lru_cache(maxsize=256)
def spot_with_path(stack: Stack) -> Spot:
    """The path ends at a collective, if there is one."""
    spot, path = spot_of(stack), []
    for call in reversed([*takewhile(lambda c: c != spot.own and not _starts_process(c), stack)]):
        if not _WRAPPERS.fullmatch(call.function):
            path.append(call.function)
        if "torch/distributed/" in call.file and _COLLECTIVES.fullmatch(call.function):
            break
    return spot._replace(path=tuple(path))


@lru_cache(maxsize=256)
def lines_of(stack: Stack) -> tuple[Line, ...]:
    """The user's own lines from the innermost out, and then the functions inside that one."""
    spot = spot_with_path(stack)
    own, lines = spot.own, list[Line]()
    while own:
        lines.append((own, None))
        stack = stack[stack.index(own) + 1 :]
        own = spot_of(stack).own
    return (*lines, *((spot.own, function) for function in spot.path))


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
