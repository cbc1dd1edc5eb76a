import time


class Clock:
    """Unix seconds that never step, whatever is done to the wall clock."""

    def __init__(self) -> None:
        self.epoch = time.time() - time.monotonic()
        self.skew = 0.0  # simulations move this, to fast-forward

    def __call__(self) -> float:
        return time.monotonic() + self.epoch + self.skew

    def offset(self) -> float:
        """How far the wall clock has stepped since the start, in whole seconds."""
        return round(time.time() - time.monotonic() - self.epoch)
