"""GPUs that are the suspect in job after job, and whether the card is to blame."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from gpumond.history.prometheus.fleet_nodes import Place
from gpumond.history.prometheus.fleet_runs import ACROSS_NODES, FleetJob, Symptom
from gpumond.model.finding import HELD_UP, LATENT_CAUSES
from gpumond.model.grouping import grouped
from gpumond.model.workload import is_workload

CardVerdict = Literal["hardware", "unclear", "host", "code"]
Ground = Literal[
    "own_readings", "beyond_chance", "late_hosts", "same_index", "few_jobs", "one_user"
]
Blame = Literal["card", "host", "code", "unexplained"]
# By GPU index and user, or None for all users: in how many jobs with peers that index was held or
# was the suspect, and in how many of those it was one card alone, by its UUID.
Tally = Counter[tuple[str, str | None, str | None]]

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


class RepeatSuspect(NamedTuple):
    uuid: str
    place: Place
    verdict: CardVerdict
    ground: Ground  # of the verdict
    named_by: list[FleetJob]
    jobs: int  # that ran on it
    blamed: Mapping[Blame, list[FleetJob]]  # those that named it, by what each points to
    host_causes: list[str]  # the commonest first


def is_the_machine(kind: str, severity: str | None, cause: str | None) -> bool:
    slows = kind == "throttled" and cause not in LATENT_CAUSES
    return severity != "info" and (slows or cause in _OF_THE_CARD)


class Suspects:
    def __init__(self, jobs: Sequence[FleetJob]) -> None:
        self._ran = grouped((uuid, job) for job in jobs for uuid in job.gpus)
        self._named: dict[str, dict[FleetJob, list[Symptom]]] = defaultdict(dict)
        self._held, self._blamed = Tally(), Tally()
        for job in jobs:
            # `info` is for checkpoints and a site's own power limit, which blame no GPU.
            slow = (one for one in job.symptoms if one.severity != "info" and one.kind in _SLOW)
            named = grouped(
                (one.suspect, one) for one in slow if one.suspect and one.cause not in LATENT_CAUSES
            )
            for uuid, symptoms in named.items():
                self._named[uuid][job] = symptoms
            if len(job.gpus) > 1:
                _tally(self._held, job, job.gpus)
                _tally(self._blamed, job, [u for u in named if _blame(named[u]) == "unexplained"])
        self.repeated = [uuid for uuid, jobs in self._named.items() if len(jobs) >= REPEATED]
        self.once = len(self._named) - len(self.repeated)

    def judged(self, places: Mapping[str, Place]) -> list[RepeatSuspect]:
        """The cards to replace come first."""
        order = get_args(CardVerdict)
        return sorted(
            (self._judged(uuid, places.get(uuid)) for uuid in self.repeated),
            key=lambda gpu: (order.index(gpu.verdict), -len(gpu.named_by), gpu.uuid),
        )

    def _judged(self, uuid: str, place: Place | None) -> RepeatSuspect:
        named = self._named[uuid]
        place = place or max(named, key=lambda job: job.seen).gpus[uuid]
        blamed: dict[Blame, list[FleetJob]] = defaultdict(list)
        for job, symptoms in named.items():
            blame = _blame(symptoms)
            habit = blame == "unexplained" and self._is_habit(job, uuid)
            blamed["code" if habit else blame].append(job)
        causes = Counter(cause for job in blamed["host"] for cause in _host_causes(named[job]))
        commonest = sorted(causes, key=lambda cause: (-causes[cause], cause))
        ran = self._ran[uuid]
        verdict, ground = _verdict(blamed, with_peers=sum(len(job.gpus) > 1 for job in ran))
        return RepeatSuspect(uuid, place, verdict, ground, list(named), len(ran), blamed, commonest)

    def _is_habit(self, job: FleetJob, uuid: str) -> bool:
        """Whether this user's jobs, or failing any, all jobs, blame that index on other cards."""
        index = job.gpus[uuid].gpu
        for user in owner(job), None:
            here, anywhere = (index, user, uuid), (index, user, None)
            if chances := self._held[anywhere] - self._held[here]:
                elsewhere = (self._blamed[anywhere] - self._blamed[here]) / chances
                on_this = self._blamed[here] / self._held[here] if self._held[here] else 1
                return elsewhere > 0 and elsewhere >= AS_OFTEN_ELSEWHERE * on_this
        return False


def _verdict(blamed: Mapping[Blame, list[FleetJob]], with_peers: int) -> tuple[CardVerdict, Ground]:
    """`with_peers` counts the card's jobs that had other GPUs too."""
    card, host, code = blamed["card"], blamed["host"], blamed["code"]
    own = card + blamed["unexplained"]
    several = len(users(own)) >= SEVERAL_USERS
    if len(card) >= REPEATED and (several or not users(own)):
        return "hardware", "own_readings"
    if several and len(own) >= max(BEYOND_CHANCE_JOBS, BEYOND_CHANCE_SHARE * with_peers):
        return "hardware", "beyond_chance"
    if len(host) >= len(code) and len(host) > len(own):
        return "host", "late_hosts"
    if len(code) > len(own):
        return "code", "same_index"
    return "unclear", "few_jobs" if several else "one_user"


def _tally(counts: Tally, job: FleetJob, uuids: Iterable[str]) -> None:
    for index, cards in grouped((job.gpus[uuid].gpu, uuid) for uuid in uuids).items():
        for user in owner(job), None:
            counts[index, user, None] += 1
            if len(cards) == 1:
                counts[index, user, cards[0]] += 1


def _blame(symptoms: Sequence[Symptom]) -> Blame:
    if any(is_the_machine(one.kind, one.severity, one.cause) for one in symptoms):
        return "card"
    return "host" if _host_causes(symptoms) else "unexplained"


def _host_causes(symptoms: Sequence[Symptom]) -> set[str]:
    exact = {one.host_cause for one in symptoms if one.host_cause}
    return exact or {one.cause for one in symptoms if one.cause in _OF_THE_HOST}


def users(jobs: Sequence[FleetJob]) -> set[str]:
    return set(map(owner, jobs)) - {""}


def owner(job: FleetJob) -> str:
    """A workload has no user, so its namespace says whose code it is."""
    return job.user or (job.account if is_workload(job.id) else "")
