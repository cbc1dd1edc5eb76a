"""The period that --from, --to and --since name."""

import re
from contextlib import suppress
from datetime import datetime

from dateutil.relativedelta import relativedelta

from gpumond.model.errors import UserError
from gpumond.model.text import moment

LONGEST_DAYS = 3650

# 03/04/2026 is not among these, since it is March in one country and April in the next.
_DAYS = "%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"
_FORMATS = {  # each with the time that it spans
    **dict.fromkeys(_DAYS, relativedelta(days=1)),
    **dict.fromkeys(("%Y-%m", "%B %Y", "%b %Y"), relativedelta(months=1)),
    **{
        f"{day} {clock}{zone}": relativedelta()
        for day in _DAYS
        for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f")
        for zone in ("", "%z", " %z")
    },
}


def period(first: str | None, last: str | None, length: int, now: int) -> tuple[int, int]:
    """Its start and end, which is now at the latest. Without `first`, it lasts `length` seconds."""
    end = now if last is None else min(_spanned(last, "--to", now)[1], now)
    start = end - length if first is None else _spanned(first, "--from", now)[0]
    if start >= now:
        raise UserError(f"--from: {moment(start)} is in the future")
    if start >= end:
        raise UserError(
            f"--to must be after --from, but {moment(start)} is not before {moment(end)}"
        )
    if end - start > LONGEST_DAYS * 86400:
        raise UserError(f"--from: the period may last {LONGEST_DAYS} days at most")
    return start, end


def start_before(start: int, end: int) -> int:
    """Of the period before: as many calendar months if these are whole, or else as long."""
    first, last = datetime.fromtimestamp(start), datetime.fromtimestamp(end)
    if all(f"{edge:%d %T}" == "01 00:00:00" for edge in (first, last)):
        return int((first - relativedelta(last, first)).timestamp())
    return 2 * start - end


def _spanned(text: str, flag: str, now: int) -> tuple[int, int]:
    """The start and end of a month, a day or a moment. It is local unless it has an offset."""
    words = " ".join(re.sub(r"(?<=\d)T(?=\d)|,", " ", text.upper()).replace("UTC", "Z").split())
    if words == "NOW" or re.fullmatch("[0-9]{10}", words):
        seconds = now if words == "NOW" else int(words)
        return seconds, seconds
    if words in ("TODAY", "YESTERDAY"):
        words = f"{datetime.fromtimestamp(now) - relativedelta(days=words != 'TODAY'):%Y-%m-%d}"
    for format, length in _FORMATS.items():
        with suppress(ValueError, OverflowError):
            start = datetime.strptime(words, format)
            if start.year >= 1971:
                return int(start.timestamp()), int((start + length).timestamp())
    raise UserError(
        f"{flag}: expected a date such as 2026-03-31, 2026-03 or '2026-03-31 18:00', not {text!r}"
    )
