"""Metric families, written in Prometheus's text format or as OpenMetrics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics

from gpumond.model.gpu import Card, Gpu

GPU = "gpu", "uuid"
_END = "# EOF\n"

Labelled = Sequence[tuple[tuple[str, ...], Gpu]]
LabelSets = Sequence[tuple[str, ...]]
Rows = Sequence[tuple[tuple[str, ...], Mapping[str, float | None]]]  # label values, and figures


class Family(NamedTuple):
    name: str  # in full, just as it is exposed
    help: str
    labels: tuple[str, ...]
    samples: Sequence[tuple[tuple[str, ...], float]]  # label values, and the value
    foreign_counter: bool = False  # dcgm-exporter's counters have no _total

    @property
    def type(self) -> str:
        return "counter" if self.foreign_counter or self.name.endswith("_total") else "gauge"


def single(name: str, help: str, value: float) -> Family:
    """A family of one series, with no labels."""
    return Family(name, help, (), [((), value)])


def table(
    prefix: str, helps: Mapping[str, str], labels: tuple[str, ...], rows: Rows
) -> Iterator[Family]:
    """A family for each name in `helps`, with a series for each row that has a value for it."""
    for name, help in helps.items():
        samples = [(own, value) for own, values in rows if (value := values.get(name)) is not None]
        yield Family(prefix + name, help, labels, samples)


def gpu_labels(card: Card) -> tuple[str, ...]:
    return str(card.index), card.uuid or ""


def text(value: object) -> str:
    return "" if value is None else str(value)


class Exposition:
    """prometheus-client writes a family's names and labels when its series change.
    In between, only the numbers are filled in, which is ten times as fast."""

    def __init__(self) -> None:
        self._templates: dict[tuple[str, bool], tuple[LabelSets, str]] = {}

    def render(self, families: Iterable[Family], openmetrics: bool) -> bytes:
        texts = []
        for family in families:
            if not family.samples:
                continue
            series, values = zip(*family.samples, strict=True)
            known = self._templates.get((family.name, openmetrics))
            if known is None or known[0] != series:
                known = series, _template(family, series, openmetrics)
                self._templates[family.name, openmetrics] = known
            texts.append(known[1] % values)
        return ("".join(texts) + (_END if openmetrics else "")).encode()


class _OwnCollector(Metric):
    def collect(self) -> Iterable[Metric]:
        return [self]


def _template(family: Family, series: LabelSets, openmetrics: bool) -> str:
    """The family's text, with a placeholder for each value."""
    # A counter of dcgm-exporter has no _total, and the client would add one.
    foreign, name = family.foreign_counter, family.name.removesuffix("_total")
    metric = _OwnCollector(name, family.help, "unknown" if foreign else family.type)
    for values in series:
        # To Prometheus an empty label is no label. A name from /proc may not be UTF-8.
        labels = zip(family.labels, values, strict=True)
        metric.add_sample(
            family.name, {k: v.encode(errors="replace").decode() for k, v in labels if v}, 0
        )
    generate = generate_openmetrics if openmetrics else generate_latest
    text = generate(metric).decode().removesuffix(_END)
    if foreign and not openmetrics:
        text = text.replace(f"# TYPE {name} untyped\n", f"# TYPE {name} counter\n")
    return text.replace("%", "%%").replace(" 0.0\n", " %s\n")
