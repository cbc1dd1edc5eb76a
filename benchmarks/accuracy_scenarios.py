"""What the ranks of a job do, and what must be said of it."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.accuracy_frames import Recording, Script

MISMATCH = frozenset({"power_util_mismatch"})
IMBALANCE = MISMATCH | {"straggler"}
HANG = frozenset({"hang"})
SPIN, SLEEP = "hang-spinning", "hang-asleep"


class Fault(NamedTuple):
    kinds: frozenset[str]  # any of these will do
    suspects: tuple[int, ...]
    onset: float
    within: float = 180
    waiting: float | None = None  # the true share
    until: float | None = None


class Scenario(NamedTuple):
    name: str
    script: Script
    faults: tuple[Fault, ...] = ()  # with none, nothing may be said to hold the job up
    gpus: int = 8
    seconds: float = 900


def scenarios(source: Recording, stretch: float = 1) -> Iterator[Scenario]:
    """`stretch` lengthens runs and deadlines for sparse readings; checkpoints keep their length."""
    for job in source.jobs:
        for scenario in (
            *_healthy(job, stretch),
            *_hangs(source, job, stretch),
            *_checkpoints(job, stretch),
            *_imbalances(source, job, stretch),
        ):
            yield scenario._replace(
                name=f"{job}/{scenario.name}", seconds=scenario.seconds * stretch
            )
    for part in source.others:
        yield Scenario(f"steady/{part}", _all(part), seconds=1800 * stretch)
    yield _working_day(source)


def _all(part: str) -> Script:
    return lambda gpu, time: part


def _after(onset: float, before: str, rest: str, odd: dict[int, str]) -> Script:
    return lambda gpu, time: before if time < onset else odd.get(gpu, rest)


def _pauses(healthy: str, length: float, period: float, odd: str = SLEEP) -> Script:
    def script(gpu: int, time: float) -> str:
        return healthy if time % period < period - length else SPIN if gpu else odd

    return script


def _healthy(job: str, stretch: float) -> Iterator[Scenario]:
    healthy = f"{job}-healthy"

    def start_up(gpu: int, time: float) -> str:
        return "idle-no-process" if time < 20 + 5 * gpu else SPIN if time < 60 else healthy

    def replicas(gpu: int, time: float) -> str:
        return SLEEP if time > (240 + 900 * gpu) * stretch else healthy

    yield Scenario("healthy", _all(healthy), seconds=1800)
    yield Scenario("staggered-start", start_up)
    yield Scenario("replicas-finish-apart", replicas, gpus=3, seconds=2400)
    yield Scenario("one-pause-of-118s", _pauses(healthy, 118, 603), seconds=900)


def _hangs(source: Recording, job: str, stretch: float) -> Iterator[Scenario]:
    healthy, onset = f"{job}-healthy", 240 * stretch
    fault = Fault(HANG, (), onset, 360 * stretch)
    one = fault._replace(suspects=(3,))
    yield Scenario("hang-one-asleep", _after(onset, healthy, SPIN, {3: SLEEP}), (one,))
    yield Scenario("hang-one-exits", _after(onset, healthy, SPIN, {3: "idle-no-process"}), (one,))
    yield Scenario("hang-one-spins", _after(onset, healthy, SLEEP, {3: SPIN}), (one,))
    yield Scenario("hang-lone-gpu", _after(onset, healthy, SPIN, {}), (fault,), gpus=1)
    for spin in (part for part in source.samples if part.startswith(SPIN)):
        yield Scenario(f"{spin}-all", _after(onset, healthy, spin, {}), (fault,), gpus=4)


def _checkpoints(job: str, stretch: float) -> Iterator[Scenario]:
    healthy = f"{job}-healthy"
    for what, odd in ("checkpoints", SLEEP), ("evaluation", healthy):
        for percent, length in (6, 25), (15, 61), (15, 108), (58, 61), (58, 108), (98, 108):
            period = length * 100 / percent
            fault = Fault(MISMATCH, (0,), period - length, 600 * stretch, percent / 100)
            if percent == 98:
                fault = fault._replace(kinds=IMBALANCE)
            yield Scenario(
                f"{what}-{percent}%-{length}s",
                _pauses(healthy, length, period, odd),
                (fault,) if percent > 50 else (),
                seconds=2400,
            )


def _imbalances(source: Recording, job: str, stretch: float) -> Iterator[Scenario]:
    healthy, onset, turn = f"{job}-healthy", 240 * stretch, 840 * stretch
    for waits in (part for part in source.samples if part.startswith(f"{job}-waiting-")):
        lag = waits.rpartition("-")[2]
        stalls = f"{job}-stalled-{lag}"
        for gpus in 2, 8:
            yield Scenario(f"all-input-bound-{lag}-x{gpus}", _all(stalls), gpus=gpus, seconds=1800)
        yield Scenario(f"cause-on-another-node-{lag}", _after(onset, healthy, waits, {}))
        if float(lag) < 0.5:
            continue  # too mild to demand or to forbid
        for what, odd, kinds in ("host-stall", stalls, MISMATCH), ("more-work", healthy, IMBALANCE):
            name = f"{what}-{lag}"
            fault = Fault(kinds, (1,), onset, 180 * stretch, source.waiting(waits))
            first = _after(onset, healthy, waits, {1: odd})
            for gpus in 2, 8:
                yield Scenario(f"{name}-x{gpus}", first, (fault,), gpus)
            two = _after(onset, healthy, waits, {1: odd, 6: odd})
            yield Scenario(f"{name}-two-suspects", two, (fault._replace(suspects=(1, 6)),))
            ending = fault._replace(until=turn)
            yield Scenario(f"{name}-clears", _then(turn, first, _all(healthy)), (ending,), 8, 1500)
            moved = _then(turn, first, _after(0, healthy, waits, {4: odd}))
            second = fault._replace(suspects=(4,), onset=turn, within=240 * stretch)
            yield Scenario(f"{name}-suspect-changes", moved, (ending, second), 8, 1500)


def _then(turn: float, first: Script, second: Script) -> Script:
    return lambda gpu, time: (first if time < turn else second)(gpu, time)


def _working_day(source: Recording) -> Scenario:
    """Every healthy load for 20 minutes in turn, with rests and a checkpoint in each."""
    stalled = [part for part in source.samples if "-stalled-" in part]
    parts = [*(f"{job}-healthy" for job in source.jobs), *source.others, *stalled]

    def script(gpu: int, time: float) -> str:
        turn, within = divmod(time, 1201)
        if within < 30 + gpu and turn % 3 == 0:
            return "idle-no-process"
        if 600 <= within < 690:
            return SPIN if gpu else SLEEP
        return parts[int(turn) % len(parts)]

    return Scenario("working-day", script, gpus=4, seconds=86400)
