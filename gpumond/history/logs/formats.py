"""The log formats. To add one, write its reader and list it in FORMATS."""

from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs import delimited, dmon
from gpumond.history.logs.table import Table
from gpumond.history.options import LogOptions, Remarks

# A test of the file's first block of text, and the reader. The first match is used.
FORMATS = [
    (dmon.matches, dmon.read),
    (lambda head: True, delimited.read),
]


def read_tables(
    head: str, blocks: Iterator[Block], options: LogOptions, remarks: Remarks
) -> Iterator[Table]:
    read = next(read for matches, read in FORMATS if matches(head))
    return map(dmon.adapt, read(blocks, options, remarks))
