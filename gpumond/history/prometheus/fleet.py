"""Reads every job of a window, one slice of time after another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from gpumond.history.prometheus.answers import TooMuch
from gpumond.history.prometheus.client import Client, Sample
from gpumond.history.prometheus.counters import STATES, TIMES, completed
from gpumond.history.prometheus.fleet_model import ACROSS_NODES, Fleet, Place, Symptom
from gpumond.history.prometheus.fleet_nodes import Nodes
from gpumond.history.prometheus.fleet_queries import FINE_SECONDS, Queries
from gpumond.history.prometheus.fleet_runs import Counters, Key, Node, NodeRun, Owner, Runs
from gpumond.history.prometheus.labels import Labels
from gpumond.model.errors import UserError
from gpumond.model.finding import HELD_UP
from gpumond.model.text import span

# A query of 8,000 GPUs scraped every 15 s then reads 12 million samples. Prometheus allows
# 50 million at once, and VictoriaMetrics a billion.
SLICE_SECONDS = 6 * 3600
LOOKBACK_SECONDS = 300  # Prometheus's own; also the shortest slice
SERIES_AT_ONCE = 200  # that are read scrape by scrape: 300,000 points in a slice
# The rules also name a suspect for a moment's imbalance. Their alert waits about this long.
LEAST_RULE_SAMPLES = 4

Found = Mapping[str, list[Sample]]


class FleetReader:
    def __init__(self, client: Client, start: float, end: float, cluster: str | None) -> None:
        self._client, self._start, self._end, self._cluster = client, start, end, cluster
        self._queries, self._nodes, self._runs = Queries(client, cluster), Nodes(), Runs()
        self._holding: set[Key] = set()
        self._incomplete: set[Node] = set()
        self._with_mig: set[Node] = set()
        self._slices: list[tuple[float, float]] = []

    def read(self) -> Fleet:
        coverage = self._queries.coverage(self._start, self._end)
        if not any(step.nodes for step in coverage):
            raise UserError(self._nothing())
        before = self._queries.slice(self._start - LOOKBACK_SECONDS, self._start)
        self._learn_nodes(before)
        for key, by_owner in self._counters(before).items():
            self._runs.begin(key, self._start, _furthest(by_owner))
        start, length = self._start, float(SLICE_SECONDS)
        while start < self._end:
            end = min(start + length, self._end)
            try:
                found = self._queries.slice(start, end)
            except TooMuch:
                if (length := (end - start) // 2) < LOOKBACK_SECONDS:
                    raise
                continue
            self._take(found, start, end)
            self._slices.append((start, end))
            start = end
        nodes, runs = self._nodes, self._runs.of
        unaccounted = {key.node for key in self._holding - runs.keys()}
        self._incomplete |= {key.node for key in runs if any(r.unaccounted for r in runs[key])}
        return Fleet(
            self._start, self._end, self._runs.jobs(), nodes.seen, coverage, nodes.simulated,
            nodes.doubled, len(unaccounted), list(self._client.warnings), len(self._incomplete),
            self._client.impossible,
        )  # fmt: skip

    def places(self, uuids: list[str]) -> dict[str, Place]:
        """Where each card was last seen. Most are found in the latest slice."""
        places: dict[str, Place] = {}
        for start, end in reversed(self._slices):
            missing = [uuid for uuid in uuids if uuid not in places]
            for uuid, place in self._queries.places(missing, start, end).items():
                places[uuid] = place._replace(node=self._nodes.names.get(place[:2], place.node))
        return places

    def _nothing(self) -> str:
        problem = f"{self._client.url} has no data from gpumond"
        when = f"in the last {span(self._end - self._start)}"
        if self._cluster is None:
            return f"{problem} {when}; does it scrape the nodes?"
        others = ", ".join(self._queries.clusters(self._end - LOOKBACK_SECONDS, self._end))
        return f"{problem} for cluster {self._cluster} {when}; it now has: {others or 'none'}"

    def _learn_nodes(self, found: Found) -> None:
        self._nodes.learn(found["nodes"], found["holds"])
        self._with_mig |= {self._nodes.of(of) for of, _ in found["holds"] if "mig_uuid" in of}

    def _take(self, found: Found, start: float, end: float) -> None:
        self._learn_nodes(found)
        held = defaultdict(set)
        for labels, _ in found["holds"]:
            held[self._key(labels)].add(labels.get("uuid"))
        self._holding |= held.keys()
        gpus = {key: len(uuids) for key, uuids in held.items()}
        first = {self._key(labels): n for labels, n in sorted(found["first"], key=lambda s: -s[1])}
        fallen = {self._key(labels) for labels, _ in found["resets"]}
        counters = self._counters(found)
        self._note_missing(found)
        # Their last samples cannot be true, but earlier ones may.
        close = list(first.keys() - counters.keys())
        for key, by_owner in counters.items():
            now, runs = _furthest(by_owner), self._runs.of.get(key)
            least = first.get(key, now.allocated)
            if runs:
                plain = runs[-1].goes_on(least, now.owner)
            else:  # unless it has counted more than the window has had time for
                plain = least <= gpus.get(key, 1) * (start - self._start + 4 * FINE_SECONDS)
            if plain and len(by_owner) == 1 and key not in fallen:
                self._runs.count(key, start, end, now)
            else:
                close.append(key)
        close.sort(key=lambda key: key.job_id)
        for n in range(0, len(close), SERIES_AT_ONCE):
            self._look_closely(close[n : n + SERIES_AT_ONCE], gpus, start, end)
        self._describe(found, end)

    def _note_missing(self, found: Found) -> None:
        """A node that lacks one counter for all of its jobs has it dropped, unless it uses MIG."""
        having = Counter(
            n for name in TIMES for n in {self._nodes.of(s.labels) for s in found[name]}
        )
        lacking = {node for node, names in having.items() if names == len(STATES)}
        self._incomplete |= lacking - self._with_mig

    def _look_closely(
        self, keys: list[Key], gpus: Mapping[Key, int], start: float, end: float
    ) -> None:
        moments: dict[float, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        wanted = set(keys)
        for name, found in self._queries.counters(start, end, {k.job_id for k in keys}).items():
            for labels, points in found:
                for time, value in points if self._key(labels) in wanted else ():
                    moments[time][name].append(Sample(labels, value))
        for time in sorted(moments):
            for key, by_owner in self._counters(moments[time]).items():
                now = _furthest(by_owner)
                if key not in self._runs.of and key in gpus:
                    # No scrape shows it as the window begins, so its earlier time is prorated.
                    earlier = now.allocated - gpus[key] * (time - self._start)
                    if earlier > 0:
                        states = {s: n * earlier / now.allocated for s, n in now.states.items()}
                        self._runs.begin(key, self._start, Counters(earlier, states, now.owner))
                self._runs.count(key, time - FINE_SECONDS, time, now)

    def _describe(self, found: Found, end: float) -> None:
        """Gives each run its name, its GPUs and its findings."""
        for labels, began in found["aliases"]:
            if run := self._runs.at(self._key(labels), began + LOOKBACK_SECONDS):
                run.alias = labels.get("alias", "")
        for labels, _ in found["holds"]:
            if run := self._runs.at(self._key(labels), end, _owner(labels)):
                self._hold(run, labels)
                run.mig = "mig_uuid" in labels
        began_at = {}
        for labels, began in *found["causes"], *found["suspects' causes"]:
            began_at[self._key(labels), labels.get("kind")] = began
            self._note(labels, began, 0)
        for labels, samples in *found["findings"], *found["suspects"]:
            self._note(labels, began_at.get((self._key(labels), labels.get("kind")), end), samples)
        for labels, samples in found["rules"]:
            run = self._runs.at(self._key(labels), end)
            named = run and any(
                one.suspect == labels.get("uuid") and one.kind in HELD_UP for one in run.symptoms
            )
            if samples >= LEAST_RULE_SAMPLES and not named:
                self._note(labels | {"kind": ACROSS_NODES, "severity": "warning"}, end, samples)

    def _note(self, labels: Labels, time: float, samples: float) -> None:
        # A finding is dated back, perhaps to before the first scrape of its run.
        if run := self._runs.at(self._key(labels), time + LOOKBACK_SECONDS):
            kind, severity, cause, host_cause, uuid = (
                labels.get(name, "") for name in ("kind", "severity", "cause", "host_cause", "uuid")
            )
            run.symptoms.append(Symptom(kind, severity, cause, host_cause, uuid, samples, time))
            self._hold(run, labels)

    def _hold(self, run: NodeRun, labels: Labels) -> None:
        if "uuid" in labels:
            node = self._nodes.of(labels)
            run.gpus[labels["uuid"]] = Place(node.cluster, node.name, labels.get("gpu", ""))

    def _counters(self, found: Found) -> dict[Key, list[Counters]]:
        """For each owner. Of a node's several targets, the latest scrape has counted most."""
        values: dict[tuple[Key, Owner], dict[str, float]] = defaultdict(dict)
        for name in TIMES:
            for labels, value in found[name]:
                own = values[self._key(labels), _owner(labels)]
                own[name] = max(value, own.get(name, 0))
        counters = defaultdict(list)
        for (key, owner), scraped in values.items():
            states = completed(scraped)
            if (allocated := states.pop("allocated", None)) is not None:
                counters[key].append(Counters(allocated, states, owner))
        return counters

    def _key(self, labels: Labels) -> Key:
        return Key(self._nodes.of(labels), labels.get("job_id", ""))


def _owner(labels: Labels) -> Owner:
    return labels.get("user", ""), labels.get("account", "")


def _furthest(counters: Iterable[Counters]) -> Counters:
    return max(counters, key=lambda one: (one.allocated, one.owner))
