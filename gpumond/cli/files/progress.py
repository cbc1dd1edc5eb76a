"""A progress bar on standard error, fed by the files that are being read."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG

from gpumond.model.files import on_read
from gpumond.traces.flight.load import is_a

DELAY_SECONDS = 1.5  # shorter work needs no sign of life
REDRAW_SECONDS = 0.1


@contextmanager
def progress(paths: Sequence[str], label: str = "Reading") -> Iterator[None]:
    """Only on a terminal. Print nothing inside: the bar is erased at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from tqdm import tqdm

    # Traces are read in forked children, so tqdm must start no thread or process of its own.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    sized = all(path != "-" and is_a(path, S_ISREG) for path in paths)
    with tqdm(
        desc=label,
        total=sum(Path(path).stat().st_size for path in paths) if sized else None,
        unit="B",
        unit_scale=True,
        delay=DELAY_SECONDS,
        mininterval=REDRAW_SECONDS,
        miniters=1,
        dynamic_ncols=True,
        leave=False,
    ) as bar:
        token = on_read.set(bar.update)
        try:
            yield
        finally:
            on_read.reset(token)
