"""Which cell of a row holds what, going by the header and the first rows."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.history.lines import Line
from gpumond.history.logs.alignment import align
from gpumond.history.logs.cards import INDEX
from gpumond.history.logs.cells import Cells, clean, is_absent, is_percent, split_number
from gpumond.history.logs.columns import (
    HIGHS,
    LIMIT,
    NEEDED,
    POWER,
    REASONS,
    UNSURE,
    Column,
    recognize,
)
from gpumond.history.logs.header import Header
from gpumond.history.logs.times import is_time
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.model.errors import UserError

Places = dict[str, tuple[int, Column]]  # by meaning

_CHECKED = 300  # rows
_NAMED = 12  # of the columns that are skipped
_ACTIVITY = "memory_activity_ratio"


class Layout(NamedTuple):
    header: Header
    width: int
    shared: Places  # what is said of the whole row
    parts: dict[int | None, Places]  # by GPU where a row holds them all, or else under None
    commas: bool  # the decimal mark
    carried: bool
    sample: list[list[str]]

    def place(self, meaning: str) -> int | None:
        return self.shared[meaning][0] if meaning in self.shared else None


def lay_out(header: Header, lines: Sequence[Line], remarks: Remarks) -> Layout:
    titles, rows, carried = align(header, lines)
    columns = _columns(titles, rows[len(rows) // 2])
    texts = {p: [row[p] for row in rows[:_CHECKED] if not is_absent(row[p])] for p in columns}
    commas = header.delimiter != "," and any("," in "".join(cells) for cells in texts.values())
    shared: Places = {}
    parts: dict[int | None, Places] = {}
    noted: set[int] = set()
    # A column with values beats one without, and then the better name wins.
    for place in sorted(columns, key=lambda place: (not texts[place], columns[place].rank)):
        column, title = columns[place], titles[place]
        if column.meaning in HIGHS or column.meaning in REASONS:
            places = parts.setdefault(column.gpu, {})
            if column.meaning in places:
                continue
            if _reads(column, title, texts[place], remarks):
                places[column.meaning] = place, _with_unit(column, title, texts[place], remarks)
            else:
                noted.add(place)
        elif column.gpu is None and (texts[place] or column.meaning == "job"):
            shared.setdefault(_identity(column, texts[place]), (place, column))
    parts = _wide(parts) or {None: parts.get(None, {})}
    for meaning, wanted in NEEDED.items():
        if any(meaning not in places for places in parts.values()):
            place = next(place for place in columns if columns[place].meaning == meaning)
            raise UserError(
                f"line {header.number + 1}: the column {titles[place]} should hold {wanted}, "
                f"but has {clean(rows[0][place])[:40]!r}; --columns can name them anew"
            )
    used = {place for places in (shared, *parts.values()) for place, _ in places.values()}
    held = {(columns[place].meaning, columns[place].gpu) for place in used}
    doubles = {place for place, column in columns.items() if (column.meaning, column.gpu) in held}
    _note_skipped(titles, rows[:_CHECKED], doubles | noted, remarks)
    for places in parts.values():
        place, _ = places.get(_ACTIVITY, (0, None))
        if "." not in (title := titles[place]) and _is_occupancy(places, rows[:_CHECKED]):
            del places[_ACTIVITY]
            remarks.note(f"the column {title} is left out: it is how full memory is, not how busy")
    return Layout(header, len(titles), shared, parts, commas, carried, rows)


def _note_skipped(
    titles: list[str], rows: list[list[str]], known: set[int], remarks: Remarks
) -> None:
    skipped = [
        title
        for place, title in enumerate(titles)
        if title and place not in known and not all(is_absent(row[place]) for row in rows)
    ]
    if skipped:
        more = f" and {len(skipped) - _NAMED} more" if len(skipped) > _NAMED else ""
        remarks.note(f"columns that are not used: {', '.join(skipped[:_NAMED])}{more}")


def _columns(titles: list[str], row: list[str]) -> dict[int, Column]:
    columns = {place: column for place, title in enumerate(titles) if (column := recognize(title))}
    if all(column.meaning != "time" for column in columns.values()):
        for place, text in enumerate(row):
            if (place not in columns or columns[place].meaning == "date") and is_time(text):
                return columns | {place: Column("time")}
    return columns


def _wide(parts: dict[int | None, Places]) -> dict[int | None, Places]:
    gpus = sorted(gpu for gpu in parts if gpu is not None and parts[gpu].keys() >= {*NEEDED})
    if len(gpus) > MAX_GPUS:
        raise UserError(f"there are more GPUs than the limit of {MAX_GPUS}")
    return {gpu: parts[gpu] for gpu in gpus}


def _identity(column: Column, texts: list[str]) -> str:
    """A column called gpu may hold any of the things that tell GPUs apart."""
    if column.meaning != "index":
        return column.meaning
    text = clean(texts[len(texts) // 2])
    if text.startswith(("GPU-", "MIG-")) and len(text) > 8:
        return "uuid"
    if text.count(":") == 2:
        return "bus"
    if len({*texts}) == len(texts) > 16 and column.rank > 0:
        return "row number"
    return "index" if INDEX.fullmatch(text) else "model"


def _numbers(column: Column, texts: Sequence[str]) -> list[float | None]:
    """Of the cells that can be read."""
    cells, numbers = Cells(column, []), []
    for text in texts:
        try:
            numbers.append(cells[text])
        except ValueError:
            continue
    return numbers


def _reads(column: Column, title: str, texts: list[str], remarks: Remarks) -> bool:
    if 2 * len(_numbers(column, texts)) >= len(texts):
        return True
    remarks.note(f"the column {title} is left out: {clean(texts[0])[:40]!r} is not understood")
    return False


def _with_unit(column: Column, title: str, texts: list[str], remarks: Remarks) -> Column:
    """Where nothing names the unit, the values may rule out the usual one."""
    try:
        numbers, units = zip(*map(split_number, texts), strict=True)
    except ValueError:
        return column
    if column.unit not in (None, UNSURE) or any(units):
        return column
    if column.unit == UNSURE and len([*filter(is_percent, numbers)]) > len(numbers) / 20:
        unit, words = "%", "percent"
    elif column.scale == 0.01 and max(numbers) <= 1 and any(0 < n < 1 for n in numbers):
        unit, words = "ratio", "a share from 0 to 1"
    elif column.meaning in (POWER, LIMIT) and min(numbers) > 5000:
        unit, words = "mw", "milliwatts"
    elif "bytes" in column.units and sorted(numbers)[len(numbers) // 2] > 2**22:
        unit, words = "bytes", "bytes"
    else:
        return column
    remarks.note(f"the column {title} is taken as {words}")
    return column._replace(unit=unit)


def _is_occupancy(places: Places, rows: list[list[str]]) -> bool:
    """Some scripts call used over total "memory utilization"."""
    names = _ACTIVITY, "memory_used_bytes", "memory_total_bytes"
    if not places.keys() >= {*names}:
        return False
    found = (places[name] for name in names)
    numbers = (_numbers(column, [row[place] for row in rows]) for place, column in found)
    errors = [
        abs(share - used / total)
        for share, used, total in zip(*numbers, strict=False)
        if share is not None and used and total and used > 0.03 * total
    ]
    return len(errors) > 10 and max(errors) < 0.011
