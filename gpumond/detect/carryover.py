"""Keeps findings, with their start, through a pause, a reload and a restart.

A carried finding stands until the checks raise it again, or until `recheck` sees that it is over.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from gpumond.detect import recheck
from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import Standstill, Unused
from gpumond.model.finding import HELD_UP, IMBALANCES, JOB_KINDS, Finding


class Sighting(NamedTuple):
    """A finding that lasts, and when it was last known to hold."""

    finding: Finding
    seen_at: float


@dataclass
class _Entry:
    finding: Finding
    seen_at: float
    read_since: float = inf  # since when its GPUs have been read again
    raised_again: bool = False  # so the check that raised it also ends it
    run: str | None = None  # of its job, once that has been seen


class Carryover:
    def __init__(self) -> None:
        self.one_look = False  # a command has no time to wait for more readings
        self._entries: list[_Entry] = []

    def carry(self, sightings: Iterable[Sighting], node: Node) -> None:
        runs = {job.id: job.run for job in node.allocation.jobs}
        self._entries = [_Entry(f, time, run=runs.get(f.job_id or "")) for f, time in sightings]

    def sightings(self, findings: Iterable[Finding], now: float) -> tuple[Sighting, ...]:
        """Takes the findings of the latest verdict, which was given at `now`."""
        return tuple(
            Sighting(finding, next((entry.seen_at for entry in self._same_as(finding)), now))
            for finding in findings
        )

    def clear(self, key: str, now: float) -> list[Finding]:
        """Ends what is carried of a GPU's hardware. The checks raise again what still holds."""
        cleared = [
            entry
            for entry in self._entries
            if entry.finding.kind not in JOB_KINDS and not entry.raised_again
            if any(card.key == key for card in entry.finding.gpus)
        ]
        self._entries = [entry for entry in self._entries if entry not in cleared]
        return [entry.finding._replace(end=now) for entry in cleared]

    def merge(
        self, node: Node, now: float, conditions: Sequence[Condition], raised: Sequence[Finding]
    ) -> list[Finding]:
        """Adds the carried findings to the checks' own. In both lists, some may have ended."""
        if not self._entries:
            return list(raised)
        raised = [rest for rest in map(self._without_idle, raised) if rest.gpus]
        others, merged, kept = list(raised), [], []
        # Those that the checks give for just the same GPUs are paired first.
        gpus = {finding.gpus for finding in raised}
        for entry in sorted(self._entries, key=lambda entry: entry.finding.gpus not in gpus):
            same = [one for one in others if recheck.is_same(entry.finding, one)]
            new = max(same, key=lambda one: one.gpus == entry.finding.gpus, default=None)
            if new:
                others.remove(new)
            is_read = recheck.is_read(entry.finding, node)
            entry.read_since = min(entry.read_since, now) if is_read else inf
            is_replaced = any(_replaces(one, entry.finding) for one in raised if one.end is None)
            if new and (new.end is None or entry.raised_again):
                finding = entry.finding = _continued(entry.finding, new)
                entry.raised_again = is_read
                entry.seen_at = now if is_read else entry.seen_at
            elif is_replaced or self._is_over(entry, node, now, conditions):
                finding = entry.finding._replace(end=max(entry.seen_at, entry.finding.raised))
            else:
                finding, entry.raised_again = entry.finding, False
            merged.append(finding)
            kept += [entry] if finding.end is None else []
        self._entries = kept
        waiting = [entry.finding for entry in kept if not entry.raised_again]
        return merged + [one for one in others if not any(_outranks(f, one) for f in waiting)]

    def _without_idle(self, new: Finding) -> Finding:
        """GPUs that fell idle at different times stay apart, though the check sees one start."""
        if new.kind != "idle_allocation":
            return new
        carried = [card for entry in self._same_as(new) for card in entry.finding.gpus]
        rest = tuple(card for card in new.gpus if not recheck.overlap([card], carried))
        return new._replace(gpus=rest, suspects=rest)

    def _same_as(self, finding: Finding) -> list[_Entry]:
        return [entry for entry in self._entries if recheck.is_same(entry.finding, finding)]

    def _is_over(
        self, entry: _Entry, node: Node, now: float, conditions: Sequence[Condition]
    ) -> bool:
        if entry.finding.kind in JOB_KINDS and _has_job_ended(entry, node):
            return True
        age = now - entry.seen_at
        shown = recheck.look(entry.finding, node, conditions, age)
        if shown.still:
            entry.finding = _lengthened(shown.still, age)
            entry.seen_at = now
            return False
        if entry.seen_at > entry.read_since and shown.over_after:  # seen again, so it may flicker
            return age >= max(shown.over_after, node.thresholds.clear_after)
        if self.one_look and entry.read_since <= now:
            return shown.over_after < inf
        return shown.over_after <= max(now - entry.read_since, 0)


def _has_job_ended(entry: _Entry, node: Node) -> bool:
    finding, allocation = entry.finding, node.allocation
    if job := next((job for job in allocation.jobs if job.id == finding.job_id), None):
        entry.run = job.run if entry.run is None else entry.run
        return job.suspended or job.run != entry.run
    if allocation.pending and entry.run is None:
        return False
    listed = any(gpu.gpu.processes is not None for gpu in node.gpus.values())
    return bool(finding.job_id) and (entry.run is not None or allocation.complete or listed)


def _replaces(new: Finding, old: Finding) -> bool:
    """It is graver, names another suspect in the job, or is one into which several have merged."""
    names_another = new.kind in IMBALANCES and old.kind in IMBALANCES and _of_one_job(new, old)
    return names_another or _outranks(new, old) or recheck.is_same(old, new)


def _outranks(one: Finding, other: Finding) -> bool:
    """A job has one finding about being held up: a hang, else an imbalance, else `waiting`."""
    if one.kind not in HELD_UP or other.kind not in HELD_UP or not _of_one_job(one, other):
        return False
    gravity = {"hang": 2, "waiting": 0}
    return gravity.get(one.kind, 1) > gravity.get(other.kind, 1)


def _of_one_job(one: Finding, other: Finding) -> bool:
    return one.job_id == other.job_id and recheck.overlap(one.gpus, other.gpus)


def _continued(old: Finding, new: Finding) -> Finding:
    start = min(old.start, new.start)
    if old.kind == "hang":  # the odd one out stays who it was, though ranks exit one by one
        new = new._replace(gpus=old.gpus, suspects=old.suspects)
    return _lengthened(new, new.start - start)._replace(
        kind=old.kind, start=start, raised=old.raised, job_id=old.job_id
    )


def _lengthened(finding: Finding, seconds: float) -> Finding:
    """For evidence that says how long the finding has lasted."""
    if isinstance(evidence := finding.evidence, Standstill | Unused):
        return finding._replace(evidence=evidence._replace(seconds=evidence.seconds + seconds))
    return finding
