"""The log formats. To add one, write its reader and list it in TABLES or DISPLAYS."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from gpumond.history.lines import Block
from gpumond.history.logs import dcgmi, delimited, dmon, gpustat, series, smi_table, wandb
from gpumond.history.logs.records import plain_lines
from gpumond.history.logs.table import Table
from gpumond.history.options import LogOptions, Remarks

Reader = Callable[[Iterator[Block], LogOptions, Remarks], Iterator[Table]]

# A test of the file's first block of text, and the reader. The first match is used.
TABLES: list[tuple[Callable[[str], bool], Reader]] = [
    (dmon.matches, dmon.read),
    (dcgmi.matches, dcgmi.read),
    (series.matches, series.read),
    (delimited.matches, delimited.read),
    (wandb.matches, wandb.read),
]
# What tools print, which may be anywhere in a job's output. The one with the most rows is used,
# since a job often prints one box of nvidia-smi before it starts a logger.
DISPLAYS: list[tuple[Callable[[str], int], Reader]] = [
    (smi_table.count, smi_table.read),
    (gpustat.count, gpustat.read),
    (gpustat.count_json, gpustat.read_json),
    (dcgmi.count, dcgmi.read),
    (series.count_scraped, series.read_scraped),
]
_SEARCHED_BLOCKS = 128  # 8 MiB
_ENOUGH_ROWS = 100  # more than one box of the largest node


def read_tables(
    head: str, blocks: Iterator[Block], options: LogOptions, remarks: Remarks
) -> Iterator[Table]:
    read: Reader | None
    if options.columns:
        read = dmon.read if dmon.matches(head) else delimited.read
    elif not (read := next((read for matches, read in TABLES if matches(head)), None)):
        read, blocks = _find_display(blocks)
    return map(dmon.adapt, read(blocks, options, remarks))


def _find_display(blocks: Iterator[Block]) -> tuple[Reader, Iterator[Block]]:
    """With none, the reader of tables says what is wrong."""
    seen, rows = [], {read: 0 for _, read in DISPLAYS}
    for block in islice(blocks, _SEARCHED_BLOCKS):
        seen.append(block)
        text = "".join(line for _, line in plain_lines([block]))
        for count, read in DISPLAYS:
            rows[read] += count(text)
        if max(rows.values()) >= _ENOUGH_ROWS:
            break
    best = max(rows, key=rows.__getitem__)
    return best if rows[best] else delimited.read, chain(seen, blocks)
