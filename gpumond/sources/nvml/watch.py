"""The XIDs that the children have sent, and the times at which no child watched a GPU."""

from collections.abc import Callable

from gpumond.model.gpu import Xid
from gpumond.model.poll import XidWatch
from gpumond.sources.nvml import messages

GAP_MEMORY_SECONDS = 900.0
_SAME_EVENT_SECONDS = 1.0


class Watches:
    """Children are known by their pids. Two overlap while one replaces the other."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._xids: list[tuple[str, Xid]] = []
        self._last_seen: dict[tuple[str, int], tuple[int, float]] = {}  # by whom, and when
        # By Card.key.
        self._watchers: dict[str, set[int]] = {}
        self._unsupported: set[str] = set()
        self._open_gaps: dict[str, float] = {}
        self._last_gaps: dict[str, tuple[float, float]] = {}  # start and end
        self._missed: dict[str, float] = {}

    def take(self, child: int, event: messages.Event) -> None:
        if isinstance(event, messages.XidSeen):
            seen_by, at = self._last_seen.get((event.key, event.code), (child, 0))
            if seen_by == child or abs(event.at - at) > _SAME_EVENT_SECONDS:
                self._last_seen[event.key, event.code] = child, event.at
                self._xids.append((event.key, Xid(event.code, self._clock())))
        elif event.supported:
            self._unsupported.discard(event.key)
            self._set(event.key, child, event.watched)
        else:
            self._unsupported.add(event.key)

    def forget(self, child: int) -> None:
        for key in self._watchers:
            self._set(key, child, False)

    def needs(self, child: int) -> bool:
        """Whether some GPU is watched by this child alone."""
        return {child} in self._watchers.values()

    def take_xids(self) -> list[tuple[str, Xid]]:
        xids, self._xids = self._xids, []
        return xids

    def of(self, key: str) -> XidWatch:
        now, gap = self._clock(), self._last_gaps.get(key)
        return XidWatch(
            bool(self._watchers.get(key)),
            key not in self._unsupported,
            self._missed.get(key, 0) + (now - self._open_gaps.get(key, now)),
            gap[1] - gap[0] if gap and now - gap[1] < GAP_MEMORY_SECONDS else None,
        )

    def _set(self, key: str, child: int, watched: bool) -> None:
        now, watchers = self._clock(), self._watchers.setdefault(key, set())
        (watchers.add if watched else watchers.discard)(child)
        if not watchers:
            self._open_gaps.setdefault(key, now)
        elif (start := self._open_gaps.pop(key, None)) is not None:
            self._last_gaps[key] = start, now
            self._missed[key] = self._missed.get(key, 0) + now - start
