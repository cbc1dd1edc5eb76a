"""What a report consists of, already in words. text.py and html.py each draw these blocks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumond.views.schema import AdviceJson, VerdictJson
from gpumond.wording.findings import FindingJson

SIMULATED = "Simulated readings, not from a real GPU"
Row = Sequence[str | None]  # None is a figure that is not known


class Head(NamedTuple):
    """The verdict, and the run's totals."""

    verdict: VerdictJson
    simulated: bool
    commands: Sequence[str]
    scope: str  # which GPUs, and when; empty if there are none
    job: Sequence[str]  # sentences on the job, in a report from Prometheus
    shares: Mapping[str, float]
    gpu_time: str | None
    facts: Mapping[str, str]  # the other totals, by their labels
    pace: Sequence[str]  # a sentence for each change
    notes: Sequence[str]


class AdviceList(NamedTuple):
    items: Sequence[tuple[AdviceJson, str]]  # each with the time that was lost


class FindingList(NamedTuple):
    items: Sequence[tuple[FindingJson, str]]  # each with when it lasted
    note: str = ""


class NotJudged(NamedTuple):
    sentences: Sequence[str]


class Table(NamedTuple):
    """One with no rows is only its notes."""

    key: str  # its id on the page
    title: str  # for the page
    header: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()  # go below it; may hold `commands`
    # The column of long names, such as kernels'. A terminal cuts them, and the page puts it first.
    names: int = 0
    shares: Sequence[Mapping[str, float]] = ()  # for a bar in each row of the page
    marked: Sequence[int] = ()  # the rows of suspects
    parts: Sequence["Table"] = ()  # each row in detail, which the page folds away


class Overview(NamedTuple):
    """What is said of several runs together."""

    title: str
    sentences: Sequence[str]
    tables: Sequence[Table]


Block = Head | AdviceList | FindingList | NotJudged | Table | Overview
