"""Which of a job's GPUs take part in its work."""

from collections.abc import Collection
from math import inf

from gpumond.detect.track import Track


def find_ranks(tracks: list[Track], suspects: Collection[Track]) -> list[Track]:
    """Leaves out the idle GPUs that the job has never used, or that had already finished."""
    busy = [track for track in tracks if track.unused_since == inf]
    if len(busy) == len(tracks):
        return tracks
    spins = [track.mode_since for track in busy if track.mode == "spinning"]
    least_watts = min([track.watts for track in busy if track.watts], default=0)

    def is_rank(track: Track) -> bool:
        if track.unused_since == inf:
            return True
        draws_like_them = (track.watts or 0) >= 0.75 * least_watts
        if track in suspects and draws_like_them:
            return True  # a long run of zeros does not end a stall that power still shows
        if track.has_worked:
            stopped_with_them = min(spins, default=track.history.edges[-1]) - 120
            return track.rest_began >= stopped_with_them
        if track.memory_used is None:
            return draws_like_them  # with no context it draws far less
        return not track.is_empty

    return list(filter(is_rank, tracks))
