"""From samples of ranks' processes to who holds the job up, why, and at which line."""

from gpumond.detect.ranks.history import RankHistory
from gpumond.detect.ranks.places import place_of

__all__ = ["RankHistory", "place_of"]
