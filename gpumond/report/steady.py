"""Tells one GPU's steady work from its start-up, its pauses and its winding down.

Advice rests on the steady part alone. Otherwise the imports and the compilation of a short run,
or the checkpoints of a long one, would pass for a slow data loader.
"""

from itertools import accumulate
from statistics import median

from gpumond.report.tally import Tally, combined

PAUSE_SECONDS = 30  # no kernel for this long is a pause, not a stall between steps
PAUSE_PIECES = 5  # in a sparse log, a few zeros in a row are chance
MAX_CELLS = 128
PARTS = 5
SHORT_SECONDS, FINISH_SECONDS = 600, 5


class SteadyWork:
    """The time from the first kernel to the last, with the pauses cut out."""

    def __init__(self) -> None:
        self.total = Tally()  # with nothing cut out
        self._cells: list[Tally] = []
        self._width = 1.0
        self._lull, self._lull_pieces = Tally(), 0

    def add(self, piece: Tally) -> None:
        self.total.absorb(piece)
        if not piece.known:
            return
        if not piece.busy:
            self._lull.absorb(piece)
            self._lull_pieces += 1
            return
        if self._lull_pieces:
            paused = self._lull.seconds >= PAUSE_SECONDS and self._lull_pieces >= PAUSE_PIECES
            if self._cells and not paused:
                self._append(self._lull)
            self._lull, self._lull_pieces = Tally(), 0
        self._append(piece)

    def steady(self) -> Tally:
        return combined(self._steady_cells())

    def usual_utilization(self) -> float:
        """What the GPU settles at. One bad stretch, wherever it lies, does not lower this."""
        cells = self._steady_cells()
        length = sum(cell.known for cell in cells)
        if not length:
            return 0
        usual = median(
            _utilization(cells, length * n / PARTS, length * (n + 1) / PARTS) for n in range(PARTS)
        )
        # Most of a short run may be warm-up. If it ends flat out, the host can keep up.
        finish = _utilization(cells, max(length - FINISH_SECONDS, 0), length)
        return max(usual, finish) if length < SHORT_SECONDS and finish >= 0.9 else usual

    def _append(self, piece: Tally) -> None:
        if not self._cells or self._cells[-1].seconds >= self._width:
            if len(self._cells) == MAX_CELLS:
                self._cells = [combined(self._cells[n : n + 2]) for n in range(0, MAX_CELLS, 2)]
                self._width *= 2
            self._cells.append(Tally())
        self._cells[-1].absorb(piece)

    def _steady_cells(self) -> list[Tally]:
        """Without the ends, where loading or saving a model runs a kernel now and then."""
        whole = combined(self._cells)
        lively = [
            n
            for n, cell in enumerate(self._cells)
            if cell.busy / cell.known >= whole.busy / whole.known / 2
        ]
        return self._cells[lively[0] : lively[-1] + 1] if lively else []


def _utilization(cells: list[Tally], start: float, end: float) -> float:
    busy = 0.0
    for cell, until in zip(cells, accumulate(cell.known for cell in cells), strict=True):
        overlap = min(end, until) - max(start, until - cell.known)
        busy += max(overlap, 0) * cell.busy / cell.known
    return busy / (end - start)
