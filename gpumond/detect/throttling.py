"""`throttled`: a GPU that has work, and is held below the speed that it should have."""

from collections.abc import Iterator, Sequence

from gpumond.detect.register import Sign
from gpumond.detect.track import BUSY, Track
from gpumond.detect.waiting import SLOW_CLOCK
from gpumond.model.finding import Severity
from gpumond.model.readings import ClockReason

_SECONDS = 60
_LOWERED = 0.9  # of the limit that such a card should have
_THERMAL = int(ClockReason.SOFTWARE_THERMAL | ClockReason.HARDWARE_THERMAL)
_BRAKE = int(ClockReason.POWER_BRAKE)
_SLOWDOWN = int(ClockReason.HARDWARE_SLOWDOWN)
_CAP = int(ClockReason.POWER_CAP)
_HOT = 83  # degrees at which most cards begin to slow down, for logs that give no reasons

_TEXTS = {
    "thermal": ("is slowed by heat", "Check its fans, airflow or coolant, and the inlet air."),
    "power_brake": (
        "is slowed by the power brake",
        "Check the node's power supplies, and the BMC's event log.",
    ),
    "hardware_slowdown": (
        "is slowed by its hardware protection",
        "Check its cooling and power cables, and the BMC's event log.",
    ),
    "lowered_cap": (
        "is held at a lowered power limit",
        "If that is not meant, restore the limit with `nvidia-smi -pl`, and check the BMC's cap.",
    ),
    "low_clock": (
        "runs far slower than its peers",
        "See `nvidia-smi -q -d PERFORMANCE,CLOCK` for locked clocks, and check its cooling.",
    ),
}


class Throttling:
    def __init__(self) -> None:
        self._full_limits: dict[str | None, float] = {}  # the highest seen, by model

    def signs(self, tracks: Sequence[Track], job_id: str | None) -> Iterator[Sign]:
        """For the GPUs of one job."""
        fastest = max([t.recent.clock or 0 for t in tracks if t.recent], default=0)
        for track in tracks:
            if track.mode != "active":
                continue
            values = track.gpu.values
            clock = values.get("sm_clock_hertz", 0)
            peers = _peer_clock(track, tracks) if 0 < clock < SLOW_CLOCK * fastest else 0
            if cause := self._cause(track, 0 < clock < SLOW_CLOCK * peers):
                yield self._sign(track, cause, peers, job_id)

    def note_limit(self, track: Track) -> None:
        name = track.card.model or track.card.key
        if track.limit and track.limit > self._full_limits.get(name, 0):
            self._full_limits[name] = track.limit

    def _highest_limit(self, track: Track) -> float:
        return self._full_limits.get(track.card.model or track.card.key, 0)

    def _full_limit(self, track: Track) -> float:
        return max(self._highest_limit(track), track.gpu.values.get("power_default_limit_watts", 0))

    def _cause(self, track: Track, slow: bool) -> str | None:
        values = track.gpu.values
        mask = values.get("clock_reasons", 0)
        reasons = int(mask) if 0 <= mask < 2**64 else 0
        if reasons & _THERMAL:
            return "thermal"
        if reasons & (_BRAKE | _SLOWDOWN):
            return "power_brake" if reasons & _BRAKE else "hardware_slowdown"
        limit = track.limit
        lowered = limit and limit < _LOWERED * self._full_limit(track)
        if limit and lowered and (reasons & _CAP or (track.watts or 0) >= 0.95 * limit):
            return "lowered_cap"
        if not slow:
            return None
        hot = "clock_reasons" not in values and values.get("temperature_celsius", 0) >= _HOT
        return "thermal" if hot else "low_clock"

    def _sign(self, track: Track, cause: str, peers: float, job_id: str | None) -> Sign:
        values, card = track.gpu.values, track.card
        facts = []
        if clock := values.get("sm_clock_hertz"):
            beside = f" beside its peers' {peers / 1e6:.0f}" if peers else ""
            facts.append(f"{clock / 1e6:.0f} MHz{beside}")
        if (degrees := values.get("temperature_celsius")) is not None:
            facts.append(f"{degrees:.0f} C")
        if track.watts:
            facts.append(f"{track.watts:.0f} W" + (f" of {track.limit:.0f}" if track.limit else ""))
        severity: Severity = "warning"
        if cause == "lowered_cap":
            facts.append(f"where such a card has {self._full_limit(track):.0f} W")
            if not peers and (track.limit or 0) >= _LOWERED * self._highest_limit(track):
                severity = "info"  # every such card here has always had it, as by a site's policy
        what, advice = _TEXTS[cause]
        evidence = f"GPU {card.index} {what}{': ' if facts else ''}{', '.join(facts)}."
        return Sign(
            "throttled", card.key, severity, cause, (card,), evidence, advice, job_id,
            must_last=_SECONDS, read_at=track.read_at,
        )  # fmt: skip


def _peer_clock(track: Track, tracks: Sequence[Track]) -> float:
    """A GPU with little to do lowers its own clock, so only busy ones are compared."""
    busy = {t: t.recent.clock for t in tracks if t.recent and t.recent.busy >= BUSY}
    clocks = [hz for t, hz in busy.items() if hz and t is not track and t.make == track.make]
    return _median(clocks) if clocks and track in busy else 0


def _median(numbers: list[float]) -> float:
    """The statistics module would cost the daemon half a MiB."""
    ordered, middle = sorted(numbers), len(numbers) // 2
    return (ordered[middle] + ordered[-1 - middle]) / 2
