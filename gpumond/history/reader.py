"""Reads any log or recording as frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

from gpumond.history.lines import read_lines
from gpumond.history.logs.columns import LIMIT
from gpumond.history.logs.frames import read_table
from gpumond.history.logs.holdings import allocation
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.recording.reader import is_recording, read_recording
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Frame, Origin
from gpumond.wording.text import gpu_names


def read_log(
    path: str, options: LogOptions, remarks: Remarks | None = None
) -> tuple[Origin, Iterator[Frame]]:
    """There is at least one frame. UserError may come now, or while the frames are read."""
    remarks = remarks or Remarks()
    with _naming(path):
        lines = read_lines(path, remarks)
        head = list(islice(lines, 1))
        if head and is_recording(head[0][1]):
            origin, frames = read_recording(chain(head, lines), remarks)
            frames = _regrouped(frames, options) if options.groups else frames
        else:
            origin, frames = read_table(chain(head, lines), options, remarks)
        if (first := next(frames, None)) is None:
            raise UserError("; ".join(["there are no readings", *remarks.notes()[-1:]]))
    return origin, _as_told(path, chain([first], frames), options)


def _regrouped(frames: Iterator[Frame], options: LogOptions) -> Iterator[Frame]:
    for frame in frames:
        cards = {gpu.card: "" for gpu in frame.gpus}
        yield frame._replace(allocation=allocation(cards, options.groups))


def _as_told(path: str, frames: Iterator[Frame], options: LogOptions) -> Iterator[Frame]:
    unseen = set().union(*options.groups)
    with _naming(path):
        for frame in frames:
            if unseen:
                unseen -= {gpu.card.index for gpu in frame.gpus}
            if options.power_limit:
                limit = {LIMIT: options.power_limit}
                gpus = (gpu._replace(values={**limit, **gpu.values}) for gpu in frame.gpus)
                frame = frame._replace(gpus=tuple(gpus))
            yield frame
        if unseen:
            raise UserError(f"--group names {gpu_names(unseen)}, which the log does not have")


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{'standard input' if path == '-' else path}: {error}") from None
