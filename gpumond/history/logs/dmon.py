"""Reads the output of `nvidia-smi dmon`: a table with terse titles, in columns of blanks."""

import re
from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs import delimited
from gpumond.history.logs.table import Table
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError

_HEADER = re.compile(r"\bgpu[ \t,;|\"]+(\w+[ \t,;|\"]+){0,40}(pwr|jpg|enc|mclk)(?![\w.])")
_TITLES = {"pwr": "power.draw", "sm": "utilization.gpu", "mem": "utilization.memory"}
# Those of --gpm-metrics. They are in percent, where DCGM's of the same name go from 0 to 1.
_TITLES |= {
    "gract": "graphics_active [%]",
    "smutil": "sm_active [%]",
    "smocc": "sm_occupancy [%]",
    "mmaact": "tensor_active [%]",
    "dram": "dram_active [%]",
    "pcitx": "pcie_tx [MiB/s]",
    "pcirx": "pcie_rx [MiB/s]",
}


def matches(head: str) -> bool:
    return "gpu" in head and _HEADER.search(head) is not None


def read(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Iterator[Table]:
    tables = delimited.read(blocks, options, remarks, hint="log it with dmon -s pucm")
    return map(_retitled, tables) if options.columns else tables


def adapt(table: Table) -> Table:
    """Goes by each table's own header, since dmon may be appended to any other log."""
    return _retitled(table) if matches(" ".join(table.titles)) else table


def _retitled(table: Table) -> Table:
    if {"pid", "type"} <= {*table.titles}:
        raise UserError(
            f"line {table.lines[0]}: nvidia-smi pmon has a row for each process, and no GPU's "
            "utilization; log with nvidia-smi dmon -s pucm -o DT"
        )
    titles = tuple(_TITLES.get(title, title) for title in table.titles)
    sections = [0] * len(table.lines)  # dmon repeats its header in mid-poll too
    return table._replace(titles=titles, sections=sections, default_interval=1)
