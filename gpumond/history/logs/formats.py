"""The log formats. To add one, write its reader and list it in TABLES or DISPLAYS."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from gpumond.history.lines import Block
from gpumond.history.logs import dcgmi, delimited, dmon, gpustat, series, smi_table, wandb
from gpumond.history.logs.header import find_header, is_numeric
from gpumond.history.logs.messages import MessageFilter
from gpumond.history.logs.nodes import MAX_NODES, Spool, unplaced
from gpumond.history.logs.prefixes import PREFIX, LabelSorter, as_blocks
from gpumond.history.logs.records import Record, as_tables, plain_lines
from gpumond.history.logs.table import Table
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError

Reader = Callable[[Iterator[Block], LogOptions, Remarks], Iterator[Table]]


def _tabled(
    read: Callable[[Iterator[Block], Remarks], Iterator[Record]], interval: float | None = None
) -> Reader:
    """For a reader of records. `interval` is the tool's own, for a log with no times."""
    return lambda blocks, options, remarks: as_tables(read(blocks, remarks), options, interval)


# A test of the file's first block of text, and the reader. The first match is used.
TABLES: list[tuple[Callable[[str], bool], Reader]] = [
    (dmon.matches, dmon.read),
    (dcgmi.matches, _tabled(dcgmi.read, dcgmi.DEFAULT_DELAY)),
    (series.matches, series.read),
    (delimited.matches, delimited.read),
    (wandb.matches, _tabled(wandb.read)),
]
# What tools print, which may be anywhere in a job's output. The one with the most rows is used,
# since a job often prints one box of nvidia-smi before it starts a logger.
DISPLAYS: list[tuple[Callable[[str], int], Reader]] = [
    (smi_table.count, _tabled(smi_table.read)),
    (gpustat.count, _tabled(gpustat.read)),
    (gpustat.count_json, _tabled(gpustat.read_json)),
    (dcgmi.count, _tabled(dcgmi.read, dcgmi.DEFAULT_DELAY)),
    (series.count_scraped, series.read_scraped),
]
_SEARCHED_BLOCKS = 128  # 8 MiB
_KEPT_CHARACTERS = 4096
_ENOUGH_ROWS = 100  # more than one box of the largest node


def read_tables(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Iterator[Table]:
    labelled, blocks = _has_labelled_rows(blocks, options)
    return (_read_labelled if labelled else _read)(blocks, options, remarks)


def _read(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Iterator[Table]:
    messages = MessageFilter()
    blocks = messages.blocks(blocks)
    head = next(blocks)
    blocks = chain([head], blocks)
    read: Reader | None
    if options.columns:
        read = dmon.read if dmon.matches(head.text) else delimited.read
    elif not (read := next((read for matches, read in TABLES if matches(head.text)), None)):
        read, blocks = _find_display(blocks)
    if not head.text.strip() and read is delimited.read and (message := messages.first()):
        raise UserError(f"there are no readings, and line {message.line} says {message.text!r}")
    return messages.tables(map(dmon.adapt, read(blocks, options, remarks)))


def _read_labelled(
    blocks: Iterator[Block], options: LogOptions, remarks: Remarks
) -> Iterator[Table]:
    spool = _sort_by_label(blocks, options, remarks)
    for label in sorted(spool.places):
        try:
            for table in _read(as_blocks(spool.read(label)), options, remarks):
                yield table._replace(labels=[label] * len(table.lines))
        except UserError as error:
            raise UserError(f"among the lines labelled {label}: {error}") from None


def _sort_by_label(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Spool[str]:
    """Each label's lines are a log of their own, if they have readings."""
    sorter, spool, logs, others = LabelSorter(), Spool[str](), set[str](), MessageFilter()
    unlabelled = 0
    earlier: dict[str, str] = {}  # a header or a time may come a block before the first row
    for block in blocks:
        for label, text in sorter.sort(block).items():
            if label and (label in logs or _count_rows(earlier.get(label, "") + text, options)):
                logs.add(label)
            else:
                next(others.blocks(iter([Block(1, text)])))
            unlabelled += 0 if label else _count_rows(text, options)
            if label in logs:
                spool.add(label, earlier.pop(label, "") + text)
            elif len(earlier) < MAX_NODES or label in earlier:
                earlier[label] = text[-_KEPT_CHARACTERS:]
    if unlabelled >= _ENOUGH_ROWS:
        remarks.doubt(
            "The readings on lines with no label are left out, since most have one: "
            "put them in a file of their own."
        )
    if (message := others.first()) and (message.fault or message.xid):
        remarks.doubt(unplaced(message), topic="node")
    return spool


def _has_labelled_rows(
    blocks: Iterator[Block], options: LogOptions
) -> tuple[bool, Iterator[Block]]:
    """A job's own messages may have labels where its logger's rows have none."""
    sorter, seen, labelled, plain = LabelSorter(), [], 0, 0
    for block in islice(blocks, _SEARCHED_BLOCKS):
        seen.append(block)
        parts = sorter.sort(block) if PREFIX.search(block.text) else {"": block.text}
        plain += _count_rows(parts.pop("", ""), options)
        labelled += sum(_count_rows(text, options) for text in parts.values())
        if max(plain, labelled) >= _ENOUGH_ROWS:
            break
    return labelled > plain, chain(seen, blocks)


def _count_rows(text: str, options: LogOptions) -> int:
    """Roughly, and in any format."""
    lines = list(islice(Block(1, text).lines(), 2 * _ENOUGH_ROWS))
    _, header = find_header(lines, options.columns) or (0, None)
    if header and header.utilization is not None:
        rows = [line.split() for _, line in lines if header.fits(line)]
        if rows := [row for row in rows if header.delimiter or is_numeric(row)]:
            return len(rows)
    if series.matches(text) or wandb.matches(text):
        return len(lines)
    return max(count(text) for count, _ in DISPLAYS)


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
