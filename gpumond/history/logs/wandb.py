"""Reads Weights & Biases' system metrics: a panel's CSV export, or history as CSV or JSON lines."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from gpumond.history.lines import Block
from gpumond.history.logs.cells import is_absent
from gpumond.history.logs.header import named_rows
from gpumond.history.logs.records import LABEL, TIME, Record
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError

# An export puts the run's name first, and adds columns that end in __MIN and __MAX.
# gpu.process.N repeats gpu.N for the GPUs that the process uses. In shared mode, /l:LABEL follows
# the metrics of every node but the primary one.
_METRIC = re.compile(
    r"(?i)(?:(.*) - )?(?:system[./])?gpu\.(?:process\.)?(\d{1,3})\.([a-z]+(?:[-_ ][a-z]+)*)"
    r"(?:/l:(?!.*__M(?:IN|AX)$)(.+))?"
)
_MARK = re.compile(r"(?i)gpu\.(?:process\.)?\d+\.(?:gpu|memory|power[WP]|temp\b)")
_PAIR = re.compile(r'"([^"]{1,200})": *([-+\w.]+)(?=[,}\s])')
_TIMES = "timestamp", "walltime", "runtime", "relativetimeprocess", "relativetimewall"
_METRICS = {
    "gpu": "utilization.gpu [%]",
    "memory": "utilization.memory [%]",  # memoryAllocated is how full it is
    "memoryAllocatedBytes": "memory.used [bytes]",
    "powerWatts": "power.draw [W]",
    "enforcedPowerLimitWatts": "enforced.power.limit [W]",
    "temp": "temperature.gpu",
    "smClock": "clocks.sm",
    "memoryClock": "clocks.mem",
    # These are in percent, or from 0 to 1 where W&B passes on the values of DCGM.
    "smActive": "sm_active",
    "smOccupancy": "sm_occupancy",
    "dramActive": "dram_active",
    "pipeTensorActive": "tensor_active",
}
_TITLES = {name.lower(): title for name, title in _METRICS.items()}


def matches(head: str) -> bool:
    return _MARK.search(head) is not None


def read(blocks: Iterator[Block], remarks: Remarks) -> Iterator[Record]:
    first = next(blocks)
    lines = chain.from_iterable(map(Block.lines, chain([first], blocks)))
    if first.text.lstrip().startswith("{"):
        return _records((number, dict(_PAIR.findall(text))) for number, text in lines)
    return _records(named_rows(lines, matches, remarks))


def _records(rows: Iterable[Record]) -> Iterator[Record]:
    names, found = set[str](), False
    for number, row in rows:
        time = row[title] if (title := _time_key(keys := tuple(row))) else ""
        gpus: dict[tuple[str, int], dict[str, str]] = {}
        for key, gpu, name in _metrics(keys):
            names.add(name)
            # The host's metrics, and other runs, have rows of their own.
            if name in _TITLES and row[key] and not is_absent(row[key]):
                gpus.setdefault(gpu, {}).setdefault(name, row[key])
        for (label, index), values in sorted(gpus.items()) if "gpu" in names else ():
            cells = {title: values.get(name, "") for name, title in _TITLES.items()}
            found = True
            yield number, {TIME: time, "index": str(index), **cells, LABEL: label}
    if names and not found:
        raise UserError(
            f"the GPU metrics ({', '.join(sorted(names))[:200]}) hold no utilization "
            '(gpu.N.gpu); save all of them with run.history(stream="system").to_csv(FILE)'
        )


@lru_cache(8)
def _time_key(keys: tuple[str, ...]) -> str | None:
    letters = {_letters(key): key for key in keys}
    return next((letters[name] for name in _TIMES if name in letters), None)


@lru_cache(8)
def _metrics(keys: tuple[str, ...]) -> list[tuple[str, tuple[str, int], str]]:
    """Each metric's key, its run or node with its GPU, and its name."""
    found = ((*match.groups(""), key) for key in keys if (match := _METRIC.fullmatch(key)))
    return [
        (key, ("/".join(filter(None, [run, node])) or "primary", int(gpu)), _letters(name))
        for run, gpu, name, node, key in found
    ]


def _letters(name: str) -> str:
    """The same for powerWatts and power_watts."""
    return re.sub("[^a-z]", "", name.lower())
