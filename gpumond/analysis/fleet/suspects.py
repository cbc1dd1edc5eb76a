"""GPUs that are the suspect in job after job, and whether the card is to blame."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpumond.history.prometheus.fleet_model import ACROSS_NODES, FleetJob, Place, Symptom
from gpumond.history.prometheus.labels import number
from gpumond.model.finding import HELD_UP
from gpumond.model.text import count

Verdict = Literal["hardware", "unclear", "host", "code"]
VERDICTS: tuple[Verdict, ...] = "hardware", "unclear", "host", "code"
Blame = Literal["card", "host", "code", "unexplained"]

REPEATED = 2  # jobs. One job's suspect says nothing about the card
SEVERAL_USERS = 2  # one user's jobs share their code and settings
# With no reading against the card, chance must be ruled out. An uneven job picks one of its
# 4 or 8 GPUs, so a healthy card is the suspect in under a quarter of its jobs even if all are.
BEYOND_CHANCE_JOBS, BEYOND_CHANCE_SHARE = 3, 0.25
# A habit of the code follows it to other cards. Half allows for runs too short to be judged.
AS_OFTEN_ELSEWHERE = 0.5

_SLOW = *HELD_UP, ACROSS_NODES, "throttled"
_OF_THE_CARD = "slowed", "link"
_OF_THE_HOST = "host_stall", "pauses"


def is_the_machine(kind: str, severity: str | None, cause: str | None) -> bool:
    return severity != "info" and (kind == "throttled" or cause in _OF_THE_CARD)


def suspicions(job: FleetJob) -> dict[str, list[Symptom]]:
    """By UUID. `info` is for checkpoints and a site's own power limit, which blame no GPU."""
    found = defaultdict(list)
    for one in job.symptoms:
        if one.suspect and one.severity != "info" and one.kind in _SLOW:
            found[one.suspect].append(one)
    return found


class Suspects:
    def __init__(self, jobs: Sequence[FleetJob]) -> None:
        self._ran: dict[str, list[FleetJob]] = defaultdict(list)
        self._named: dict[str, dict[FleetJob, list[Symptom]]] = defaultdict(dict)
        # By GPU index and user, or None for all users: in how many jobs with peers that index was
        # held or was the suspect, and in how many of those it was one card alone, by its UUID.
        self._held: Counter[tuple[str, str | None, str | None]] = Counter()
        self._blamed: Counter[tuple[str, str | None, str | None]] = Counter()
        for job in jobs:
            named = suspicions(job)
            for uuid in job.gpus:
                self._ran[uuid].append(job)
            for uuid, symptoms in named.items():
                self._named[uuid][job] = symptoms
            if len(job.gpus) > 1:
                _tally(self._held, job, list(job.gpus))
                _tally(self._blamed, job, [u for u in named if _blame(named[u]) == "unexplained"])

    @property
    def repeated(self) -> list[str]:
        return [uuid for uuid, jobs in self._named.items() if len(jobs) >= REPEATED]

    @property
    def once(self) -> int:
        return len(self._named) - len(self.repeated)

    def as_json(self, places: Mapping[str, Place]) -> list[dict[str, Any]]:
        rows = [self._row(uuid, places.get(uuid)) for uuid in self.repeated]
        return sorted(
            rows,
            key=lambda row: (VERDICTS.index(row["verdict"]), -row["suspect_jobs"], row["uuid"]),
        )

    def _row(self, uuid: str, place: Place | None) -> dict[str, Any]:
        named = self._named[uuid]
        place = place or max(named, key=lambda job: job.seen).gpus[uuid]
        blamed: dict[Blame, list[FleetJob]] = defaultdict(list)
        for job, symptoms in named.items():
            blame = _blame(symptoms)
            habit = blame == "unexplained" and self._is_habit(job, uuid)
            blamed["code" if habit else blame].append(job)
        verdict, reason = self._judge(uuid, blamed, place)
        return {
            "uuid": uuid,
            "serial": place.serial or None,
            "cluster": place.cluster or None,
            "node": place.node,
            "index": number(place.gpu),
            "suspect_jobs": len(named),
            "jobs": len(self._ran[uuid]),
            "users": len(_users(list(named))) or None,
            "job_ids": sorted(job.id for job in named),
            "verdict": verdict,
            "reason": reason,
        }

    def _is_habit(self, job: FleetJob, uuid: str) -> bool:
        """Whether this user's jobs, or failing any, all jobs, blame that index on other cards."""
        index = job.gpus[uuid].gpu
        for user in job.user, None:
            here, anywhere = (index, user, uuid), (index, user, None)
            if chances := self._held[anywhere] - self._held[here]:
                elsewhere = (self._blamed[anywhere] - self._blamed[here]) / chances
                on_this = self._blamed[here] / self._held[here] if self._held[here] else 1
                return elsewhere > 0 and elsewhere >= AS_OFTEN_ELSEWHERE * on_this
        return False

    def _judge(
        self, uuid: str, blamed: Mapping[Blame, list[FleetJob]], place: Place
    ) -> tuple[Verdict, str]:
        card, host, code = blamed["card"], blamed["host"], blamed["code"]
        own = [*card, *blamed["unexplained"]]
        users, with_peers = _users(own), sum(len(job.gpus) > 1 for job in self._ran[uuid])
        whose = count(len(users), "user") if users else "hidden users"
        slow = f"It was the slow one in {count(len(own), 'job')} of {whose}"
        often = len(own) >= max(BEYOND_CHANCE_JOBS, BEYOND_CHANCE_SHARE * with_peers)
        several = len(users) >= SEVERAL_USERS
        if len(card) >= REPEATED and (several or not users):
            return "hardware", (f"{slow}, and in {len(card)} its own clock or link was down.")
        if often and several:
            return "hardware", (f"{slow}, and neither their hosts nor their code explain it.")
        if len(host) >= len(code) and len(host) > len(own):
            causes = Counter(c for job in host for c in _host_causes(self._named[uuid][job]))
            named = ", ".join(sorted(causes, key=lambda cause: (-causes[cause], cause)))
            return "host", f"In {count(len(host), 'job')} its rank was late on the host: {named}."
        if len(code) > len(own):
            return "code", (
                f"Such jobs wait for GPU {place.gpu} on other nodes too, so it follows the code."
            )
        if several:
            return "unclear", f"{slow}, which may be chance."
        why = "Their code may be the cause" if users else "They may all be one user's"
        return "unclear", f"{slow}. {why}; try another job on it."


def _tally(
    counts: Counter[tuple[str, str | None, str | None]], job: FleetJob, uuids: Sequence[str]
) -> None:
    by_index = defaultdict(list)
    for uuid in uuids:
        by_index[job.gpus[uuid].gpu].append(uuid)
    for index, cards in by_index.items():
        for user in job.user, None:
            counts[index, user, None] += 1
            if len(cards) == 1:
                counts[index, user, cards[0]] += 1


def _blame(symptoms: Sequence[Symptom]) -> Blame:
    if any(is_the_machine(one.kind, one.severity, one.cause) for one in symptoms):
        return "card"
    return "host" if _host_causes(symptoms) else "unexplained"


def _host_causes(symptoms: Sequence[Symptom]) -> set[str]:
    exact = {one.host_cause for one in symptoms if one.host_cause}
    if exact or any(one.cause for one in symptoms):
        return exact or {one.cause for one in symptoms if one.cause in _OF_THE_HOST}
    # With no cause exported, this kind still means that the suspect had nothing to run.
    return {"host_stall" for one in symptoms if one.kind == "power_util_mismatch"}


def _users(jobs: Sequence[FleetJob]) -> set[str]:
    return {job.user for job in jobs if job.user}
