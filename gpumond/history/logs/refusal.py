"""Says why a file with no usable header is refused, and hints only at what can work."""

import re
from collections.abc import Sequence
from statistics import mode

from gpumond.history.lines import Line
from gpumond.history.logs.cells import is_absent, split_number
from gpumond.history.logs.columns import recognize
from gpumond.history.logs.header import DELIMITERS, VALUE, Header, has_values, is_numeric, split

LOG_AGAIN = (
    "log with nvidia-smi -l 1 --format=csv "
    "--query-gpu=timestamp,index,utilization.gpu,utilization.memory,power.draw"
)
# A title that says what else a column holds. nvidia-smi's own names have a dot.
_OTHER = re.compile(r"(?i)[a-z]\.[a-z]|fan|cpu|mem|ram|temp|pow|watt|energy|loss|acc|epoch|step")


def hint(header: Header, lines: Sequence[Line]) -> str:
    """For a header that names no utilization."""
    rows = [split(text, header.delimiter, len(header.titles)) for _, text in lines]
    rows = [row for row in rows if len(row) == len(header.titles) and has_values(row)]
    return "--columns can name it" if _may_hold_utilization(rows, header.titles) else LOG_AGAIN


def no_readings(header_line: int) -> str:
    return f"there are no readings after line {header_line}"


def no_header(lines: Sequence[Line]) -> str:
    if any(re.search(r"=NVSMI LOG=|<nvidia_smi_log>", text) for _, text in lines):
        return f"line 1: this is the output of nvidia-smi -q, not a table; {LOG_AGAIN}"
    lines = [line for line in lines if line[1].strip()] or lines
    number, text = lines[0]
    if "\0" in text or "\3\4" in text:
        return "this is not UTF-8 or UTF-16 text; save the sheet as CSV, or unpack it"
    for mark in DELIMITERS:
        rows = [row for _, line in lines if has_values(row := split(line, mark))]
        rows = [row for row in rows if mark or is_numeric(row)]
        if len(rows) * 2 < len(lines) or text.lstrip().startswith("{"):
            continue
        width, first = mode(map(len, rows)), split(text, mark)
        titles = first if len(first) == width and not has_values(first) else [""] * width
        if _may_hold_utilization([row for row in rows if len(row) == width], titles):
            return (
                f"line {number} is no header: {text.strip()[:60]!r}; name the columns, as in "
                "--columns timestamp,index,utilization.gpu,power.draw"
            )
        return f"line {number}: no column of {text.strip()[:60]!r} holds utilization; {LOG_AGAIN}"
    return (
        f"line {number}: {text.strip()[:60]!r} begins no log of GPU utilization that gpumond "
        f"reads (a table, nvidia-smi, gpustat, DCGM or Weights & Biases); {LOG_AGAIN}"
    )


def _may_hold_utilization(rows: Sequence[Sequence[str]], titles: Sequence[str]) -> bool:
    columns = zip(titles, zip(*rows, strict=True), strict=False)
    return any(
        _are_shares(cells)
        for title, cells in columns
        if not (recognize(title) or _OTHER.search(title))
    )


def _are_shares(cells: Sequence[str]) -> bool:
    """Numbers up to 100 that do not count the rows or the GPUs."""
    texts = [cell for cell in cells if not is_absent(cell)]
    try:
        numbers, units = zip(*map(split_number, filter(VALUE.match, texts)), strict=True)
    except ValueError:
        return False
    kinds = len({*numbers})
    counts = kinds > 1 and all(n == numbers[0] + row % kinds for row, n in enumerate(numbers))
    return {*units} <= {"", "%"} and 0 <= min(numbers) <= max(numbers) <= 100 and not counts
