"""GPUs that are the suspect in job after job, and whether the card is to blame."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from gpumond.history.prometheus.fleet_model import ACROSS_NODES, FleetJob, Place, Symptom
from gpumond.model.finding import HELD_UP

CardVerdict = Literal["hardware", "unclear", "host", "code"]
Ground = Literal[
    "own_readings", "beyond_chance", "late_hosts", "same_index", "few_jobs", "one_user"
]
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


class RepeatSuspect(NamedTuple):
    uuid: str
    place: Place
    verdict: CardVerdict
    ground: Ground  # of the verdict
    named_by: list[FleetJob]
    jobs: int  # that ran on it
    card_jobs: int  # in which its own clock or link was down
    unexplained_jobs: int
    slow_users: int  # whose jobs those two are
    host_jobs: int  # in which its rank was late on the host
    host_causes: list[str]  # the commonest first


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
        return RepeatSuspect(
            uuid,
            place,
            *_verdict(blamed, with_peers=sum(len(job.gpus) > 1 for job in self._ran[uuid])),
            named_by=list(named),
            jobs=len(self._ran[uuid]),
            card_jobs=len(blamed["card"]),
            unexplained_jobs=len(blamed["unexplained"]),
            slow_users=len(users(blamed["card"] + blamed["unexplained"])),
            host_jobs=len(blamed["host"]),
            host_causes=sorted(causes, key=lambda cause: (-causes[cause], cause)),
        )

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
    return exact or {one.cause for one in symptoms if one.cause in _OF_THE_HOST}


def users(jobs: Sequence[FleetJob]) -> set[str]:
    return {job.user for job in jobs if job.user}
