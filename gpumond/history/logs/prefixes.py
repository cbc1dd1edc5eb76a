"""The labels that srun -l, pdsh, mpirun, torchrun, kubectl and Ray put in front of each line."""

import re
from collections.abc import Iterable, Iterator

from gpumond.history.lines import BLOCK_SIZE, Block
from gpumond.history.logs.header import parse_header
from gpumond.history.logs.records import plain_lines, time_line

_NAME = r"(?!(?i:gpu|cuda)[-_]?\d\W|\d{6}|\d+\.\d+[:\]])\w[\w./,@-]{0,99}"  # not a GPU or a time
PREFIX = re.compile(
    rf"^ *(?:\[({_NAME})\](?:<stdout>)?:? ?|({_NAME}): |\(\w+ (pid=[^)\n]{{1,60}})\) )", re.M
)
_DATE_LABELS = "time", "date", "timestamp"


class LabelSorter:
    """A header or a time with no label, as in `date; pdsh nvidia-smi`, is for every label."""

    def __init__(self) -> None:
        self._shared = ("", "")  # the latest such header and time
        self._given: dict[str, tuple[str, str]] = {}

    def sort(self, block: Block) -> dict[str, str]:
        """Each label's lines without the label. Lines that have none are under the empty name."""
        parts: dict[str, list[str]] = {}
        for _, text in plain_lines([block]):
            if not (prefix := PREFIX.match(text)) or (prefix[2] or "").lower() in _DATE_LABELS:
                parts.setdefault("", []).append(text)
                if time_line(text):
                    self._shared = self._shared[0], text
                elif (header := parse_header(text)) and header.utilization is not None:
                    self._shared = text, self._shared[1]
                continue
            label = prefix[1] or prefix[2] or prefix[3]
            lines = parts.setdefault(label, [])
            if (given := self._given.get(label, ("", ""))) != self._shared:
                lines += [new for new, old in zip(self._shared, given, strict=True) if new != old]
                self._given[label] = self._shared
            lines.append(text[prefix.end() :])
        return {label: "".join(lines) for label, lines in parts.items()}


def as_blocks(texts: Iterable[str]) -> Iterator[Block]:
    number, pending = 1, ""
    for text in texts:
        if len(pending := pending + text) >= BLOCK_SIZE:
            yield Block(number, pending)
            number, pending = number + pending.count("\n"), ""
    if pending:
        yield Block(number, pending)
