"""The kind of work that a stack shows, in the words of a training step."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, cast

from gpumond.detect.ranks.places import spot_of
from gpumond.model.rank import Call, Stack

Work = Literal[
    "data",
    "forward",
    "backward",
    "optimizer",
    "collective",
    "synchronize",
    "checkpoint",
    "imports",
    "queue",
    "idle",  # a loader worker with no batch to make
    "other",
    "unread",  # its stack was asked for, and could not be read
]


def _matcher(**kinds: str) -> Callable[[Call], Work | None]:
    """From each kind's pattern for FILE:FUNCTION."""
    pattern = re.compile("|".join(f"(?P<{kind}>{text})" for kind, text in kinds.items()))

    @lru_cache(maxsize=4096)
    def kind_of(call: Call) -> Work | None:
        match = pattern.search(f"{call.file}:{call.function}")
        return cast(Work, match.lastgroup) if match else None

    return kind_of


# These count only beneath the user's innermost line: a whole program may run inside an import,
# and Lightning runs the training step inside the optimizer's.
_imports = _matcher(imports=r"^<frozen importlib")
_called = _matcher(
    optimizer=r"torch/optim/",
    synchronize=r"torch/(cuda|accelerator)/.*:synchronize$",
)
# These count wherever they are. torch/utils/checkpoint.py recomputes activations, and saves none.
_around = _matcher(
    checkpoint=r"torch/serialization\.py:|torch/distributed/checkpoint/|/safetensors/"
    r"|:_?(save|load)_(checkpoint|pretrained)$",
    data=r"torch/utils/data/",
    backward=r"torch/autograd/.*:(backward|grad|_engine_run_backward)$",
    forward=r"torch/nn/modules/module\.py:_call_impl$",
)


def work_of(stack: Stack, in_loader: bool) -> Work:
    if not stack:
        return "unread"
    spot = spot_of(stack)
    if in_loader:
        return "idle" if spot.activity == "idle" else "data"
    if spot.activity == "collective":
        return "collective"
    called = stack[: stack.index(spot.own)] if spot.own in stack else stack
    # The outermost decides: a data set that calls torch.load or a model is still loading data.
    for kinds in map(_around, reversed(stack)), map(_imports, called), map(_called, called):
        if kind := next(filter(None, kinds), None):
            return kind
    return "queue" if spot.activity == "idle" else "other"
