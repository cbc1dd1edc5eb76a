"""Reads every job of a window, one slice of time after another."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from gpumond.history.prometheus.answers import TooMuch
from gpumond.history.prometheus.client import Client, Sample
from gpumond.history.prometheus.counters import JOB_COUNTERS, STATES, TIMES, completed
from gpumond.history.prometheus.fleet_cards import Cards
from gpumond.history.prometheus.fleet_nodes import Node, Nodes, Place, Target, target_of
from gpumond.history.prometheus.fleet_queries import (
    FINE_SECONDS,
    LOOKBACK_SECONDS,
    SLICE_SECONDS,
    Found,
    Queries,
)
from gpumond.history.prometheus.fleet_runs import ACROSS_NODES, Counters, Key, Owner, Runs, Symptom
from gpumond.history.prometheus.promql import Labels, window
from gpumond.model.errors import UserError
from gpumond.model.finding import HELD_UP
from gpumond.model.grouping import grouped
from gpumond.model.text import moment, span

SERIES_AT_ONCE = 200  # that are read scrape by scrape: 300,000 points in a slice
# The rules also name a suspect for a moment's imbalance. Their alert waits about this long.
LEAST_RULE_SAMPLES = 4
FLOPS_POINTS = 50  # the least in a window, unless it has fewer scrapes or the fleet is large
# Sampling FLOP utilization is the costliest query, and a large fleet's totals need it less often.
# Every 35 minutes at the least, which does not keep step with hourly checkpoints.
FLOPS_GPUS, FLOPS_SPARSEST = 100, 7
FLOPS_TOTAL_SPARSER = 11  # for the period before, of which only the total is given


class NoData(UserError):
    """The window holds nothing of gpumond's."""


class Fleet:
    """What a fleet's jobs did in a window of time."""

    def __init__(
        self, client: Client, start: float, end: float, cluster: str | None, causes: bool = True
    ) -> None:
        """Without `causes` it reads the totals alone, and no findings or errors."""
        self.client, self.start, self.end = client, start, end
        self._queries, self._cluster, self._causes = Queries(client, cluster), cluster, causes
        self.nodes, self._runs = Nodes(), Runs()
        self.silent: set[Target] = set()  # that listed no GPUs, neither in the window nor before
        self._holding: set[Key] = set()
        self._with_mig: set[Node] = set()
        self._slices: list[tuple[float, float]] = []
        self.incomplete: set[Node] = set()  # that lack some of their jobs' counters
        self.coverage = self._queries.coverage(start, end)
        if not any(step.nodes for step in self.coverage):
            raise NoData(self._nothing(cluster))
        self._read()
        self._add_silent_nodes()
        self.jobs = self._runs.jobs()
        # The nodes whose jobs had no counters.
        self.unaccounted = {key.node for key in self._holding - self._runs.keys()}
        self.incomplete |= {
            key.node for key, runs in self._runs.items() if any(run.unaccounted for run in runs)
        }

    def _read(self) -> None:
        before = self._queries.slice(self.start - LOOKBACK_SECONDS, self.start, self._causes)
        self._learn_nodes(before)
        self.cards = Cards(self._queries, self.nodes, before)
        self.has_past = bool(before["nodes"] or before["targets"])  # or the history begins later
        self._listing: set[Target] = set()
        for key, by_owner in self._counters(before).items():
            self._runs.begin(key, self.start, max(by_owner))
        start, length = self.start, float(SLICE_SECONDS)
        while start < self.end:
            end = min(start + length, self.end)
            try:
                found = self._queries.slice(start, end, self._causes)
            except TooMuch:
                if (length := (end - start) // 2) < LOOKBACK_SECONDS:
                    raise
                continue
            self._take(found, start, end)
            self._slices.append((start, end))
            start = end

    def _add_silent_nodes(self) -> None:
        """A target that was down throughout still has the GPUs that it last listed."""

        def last(name: str, targets: set[Target]) -> list[Sample]:
            found = self._queries.earlier(name, "instance", {of[1] for of in targets}, self.start)
            return [sample for sample in found if target_of(sample.labels) in targets]

        cards = last("gpumond_gpu_info", self.silent - self._listing)
        known = {target_of(labels) for labels, _ in cards}
        infos = last("gpumond_info", known)
        self.nodes.learn(infos, cards)
        self.cards.add_slots([one for one in cards if one.labels["uuid"] not in self.cards.places])
        self.silent -= self._listing | known

    @property
    def gpus(self) -> int:
        return sum(map(len, self.cards.slots.values()))

    def before(self, start: float) -> "Fleet | None":
        """The totals of the period that ends where this one starts."""
        try:
            return Fleet(self.client, start, self.start, self._cluster, False)
        except NoData:
            return None

    def present(self, uuids: list[str]) -> set[str]:
        """The cards that a node listed as the window ended."""
        ending = self.end - LOOKBACK_SECONDS, self.end
        found = self._queries.of_cards("count_over_time", "info", uuids, *ending)
        return {labels["uuid"] for labels, _ in found}

    def places(self, uuids: list[str]) -> dict[str, Place]:
        """Where each card was last seen. One that failed may have stopped giving its serial."""
        cards, serials = self._last_seen("info", uuids), self._last_seen("serial_info", uuids)
        return {
            uuid: self.nodes.place(Labels(serials.get(uuid, {}) | labels))
            for uuid, labels in (serials | cards).items()
        }

    def _last_seen(self, name: str, uuids: list[str]) -> dict[str, Labels]:
        """Most are found in the latest slice. Moving a card takes longer than one step."""
        found: dict[str, Labels] = {}
        for start, end in reversed(self._slices):
            series = self._queries.scrapes(name, uuids - found.keys(), start, end, LOOKBACK_SECONDS)
            found |= {of["uuid"]: of for of, _ in sorted(series, key=lambda s: s.points[-1][0])}
        return found

    def _nothing(self, cluster: str | None) -> str:
        problem = f"{self.client.url} has no data from gpumond"
        when = f"in the {span(self.end - self.start)} up to {moment(self.end)}"
        if cluster is None:
            return f"{problem} {when}; does it scrape the nodes?"
        query = f"count by (cluster) (count_over_time(gpumond_info{window(LOOKBACK_SECONDS)}))"
        found = self.client.instant(query, self.end)
        others = ", ".join(sorted(of["cluster"] for of, _ in found if "cluster" in of))
        return f"{problem} for cluster {cluster} {when}; at its end it has: {others or 'none'}"

    def _learn_nodes(self, found: Found) -> None:
        self.nodes.learn(found["nodes"], found["holds"] + found["cards"])
        self._with_mig |= {self.nodes.of(of) for of, _ in found["holds"] if "mig_uuid" in of}

    def _take(self, found: Found, start: float, end: float) -> None:
        self._learn_nodes(found)
        self.cards.take(found, start, end)
        self.silent |= {target_of(labels) for labels, _ in found["targets"] + found["nodes"]}
        self._listing |= {target_of(labels) for labels, _ in found["cards"]}
        held = grouped((self._key(labels), labels["uuid"]) for labels, _ in found["holds"])
        self._holding |= held.keys()
        gpus = {key: len(set(uuids)) for key, uuids in held.items()}
        first = {self._key(labels): n for labels, n in sorted(found["first"], key=lambda s: -s[1])}
        fallen = {self._key(labels) for labels, _ in found["resets"]}
        counters = self._counters(found)
        self._note_missing(found)
        # Jobs to read scrape by scrape, beginning with those whose last sample was impossible.
        close = list(first.keys() - counters.keys())
        for key, by_owner in counters.items():
            now, runs = max(by_owner), self._runs.get(key)
            least = first.get(key, now.allocated)
            if runs:
                plain = runs[-1].goes_on(least, now.owner)
            else:  # a count that is too high for the window so far began before it
                plain = least <= gpus.get(key, 1) * (start - self.start + 4 * FINE_SECONDS)
            if plain and len(by_owner) == 1 and key not in fallen:
                self._runs.count(key, start, end, now)
            else:
                close.append(key)
        close.sort(key=lambda key: key.job_id)
        for n in range(0, len(close), SERIES_AT_ONCE):
            self._look_closely(close[n : n + SERIES_AT_ONCE], gpus, start, end)
        self._describe(found, end)
        self._add_findings(found, end)
        self._take_flops(gpus, start, end)

    def _take_flops(self, gpus: Mapping[Key, int], start: float, end: float) -> None:
        step = min(max((self.end - self.start) // FLOPS_POINTS, FINE_SECONDS), LOOKBACK_SECONDS)
        step *= min(1 + self.gpus // FLOPS_GPUS, FLOPS_SPARSEST)
        is_long = self.end - self.start >= step * FLOPS_TOTAL_SPARSER * FLOPS_POINTS / 2
        if not self._causes and is_long and self.gpus >= FLOPS_GPUS:
            step *= FLOPS_TOTAL_SPARSER
        ratios = {  # a node with several targets counts once
            (self._key(labels), _owner(labels), time): ratio
            for labels, points in self._queries.flops(start, end, step)
            for time, ratio in points
        }
        for (key, owner, time), ratio in ratios.items():
            if run := self._runs.at(key, time, owner):
                run.flops += ratio * step * gpus.get(key, 0)
                run.flops_seconds += step * gpus.get(key, 0)

    def _note_missing(self, found: Found) -> None:
        """A node that lacks one counter for all of its jobs has it dropped, unless it uses MIG."""
        having = Counter(
            n for name in TIMES for n in {self.nodes.of(s.labels) for s in found[name]}
        )
        lacking = {node for node, names in having.items() if names == len(STATES)}
        self.incomplete |= lacking - self._with_mig

    def _look_closely(
        self, keys: list[Key], gpus: Mapping[Key, int], start: float, end: float
    ) -> None:
        moments: dict[float, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        wanted = set(keys)
        for name, found in self._queries.counters({k.job_id for k in keys}, start, end).items():
            for labels, points in found:
                for time, value in points if self._key(labels) in wanted else ():
                    moments[time][name].append(Sample(labels, value))
        for time in sorted(moments):
            for key, by_owner in self._counters(moments[time]).items():
                now = max(by_owner)
                if key not in self._runs and key in gpus:
                    # No scrape shows it as the window begins, so its earlier time is prorated.
                    earlier = now.allocated - gpus[key] * (time - self.start)
                    if earlier > 0:
                        part = earlier / now.allocated
                        states = {state: n * part for state, n in now.states.items()}
                        before = Counters(earlier, now.owner, states, (now.energy or 0) * part)
                        self._runs.begin(key, self.start, before)
                self._runs.count(key, time - FINE_SECONDS, time, now)

    def _describe(self, found: Found, end: float) -> None:
        """Gives each run its name, its GPUs and its partition."""
        for labels, began in found["aliases"]:
            if run := self._runs.at(self._key(labels), began + LOOKBACK_SECONDS):
                run.alias = labels["alias"]
        for labels, _ in found["holds"]:
            if run := self._runs.at(self._key(labels), end, _owner(labels)):
                run.hold(labels["uuid"], self.nodes.place(labels))
                run.mig = "mig_uuid" in labels
        # Only the second has a job that no scrape saw running, and only the first is in 0.2.
        for labels, _ in found["holds"] + found["partitions"]:
            if run := self._runs.at(self._key(labels), end, _owner(labels)):
                run.partition = labels["partition"] or run.partition

    def _add_findings(self, found: Found, end: float) -> None:
        began_at = {}
        ports = grouped(
            ((labels["cluster"], labels["job_id"]), self.nodes.of(labels))
            for labels, _ in found["ports"]
        )
        for labels, began in *found["causes"], *found["suspects' causes"]:
            # A node knows of its own faulty ports, but not of those on the job's other nodes.
            faulty = set(ports.get((labels["cluster"], labels["job_id"]), ()))
            if labels["kind"] == "waiting" and faulty - {self.nodes.of(labels)}:
                labels = Labels(labels, cause="port")
            began_at[self._key(labels), labels["kind"]] = began
            self._note(labels, began, 0)
        for labels, samples in *found["findings"], *found["suspects"]:
            self._note(labels, began_at.get((self._key(labels), labels["kind"]), end), samples)
        for labels, samples in found["rules"]:
            run = self._runs.at(self._key(labels), end)
            named = run and any(
                one.suspect == labels.get("uuid") and one.kind in HELD_UP for one in run.symptoms
            )
            if samples >= LEAST_RULE_SAMPLES and not named:
                self._note(Labels(labels, kind=ACROSS_NODES, severity="warning"), end, samples)

    def _note(self, labels: Labels, time: float, samples: float) -> None:
        # A finding is dated back, perhaps to before the first scrape of its run.
        if run := self._runs.at(self._key(labels), time + LOOKBACK_SECONDS):
            kind, severity, cause = labels["kind"], labels["severity"], labels["cause"]
            host_cause, uuid = labels["host_cause"], labels["uuid"]
            run.symptoms.append(Symptom(kind, severity, cause, host_cause, uuid, samples, time))
            run.hold(uuid, self.nodes.place(labels))

    def _counters(self, found: Found) -> dict[Key, list[Counters]]:
        """For each owner. Of a node's several targets, the latest scrape has counted most."""
        values: dict[tuple[Key, Owner], dict[str, float]] = defaultdict(dict)
        for name in JOB_COUNTERS:
            for labels, value in found[name]:
                own = values[self._key(labels), _owner(labels)]
                own[name] = max(value, own.get(name, 0))
        counters = defaultdict(list)
        for (key, owner), scraped in values.items():
            energy = scraped.pop("energy", None)
            states = completed(scraped)
            if (allocated := states.pop("allocated", None)) is not None:
                counters[key].append(Counters(allocated, owner, states, energy))
        return counters

    def _key(self, labels: Labels) -> Key:
        return Key(self.nodes.of(labels), labels["job_id"])


def _owner(labels: Labels) -> Owner:
    return labels["user"], labels["account"]
