"""Reads any log or recording as frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from gpumond.history.lines import Block, read_blocks
from gpumond.history.logs.formats import read_tables
from gpumond.history.logs.frames import allocate, read_frames
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.recording import is_recording
from gpumond.model.errors import UserError
from gpumond.model.readings import LIMIT
from gpumond.model.snapshot import Frame, Origin
from gpumond.wording.text import gpu_names


def read_log(
    path: str, options: LogOptions, remarks: Remarks | None = None
) -> tuple[Origin, Iterator[Frame]]:
    """There is at least one frame. UserError may come now, or while the frames are read."""
    remarks = remarks or Remarks()
    with _errors_name(path):
        blocks = read_blocks(path, remarks)
        if (head := next(blocks, None)) is None or head.text.isspace():
            raise UserError("the file is empty")
        blocks = chain([head], blocks)
        if is_recording(head.text.partition("\n")[0]):
            from gpumond.history.recording.reader import read_recording  # msgspec is slow to import

            origin, frames = read_recording(chain.from_iterable(map(Block.lines, blocks)), remarks)
            if options.groups:
                frames = (
                    f._replace(allocation=allocate({g.card: "" for g in f.gpus}, options.groups))
                    for f in frames
                )
        else:
            tables = read_tables(head.text, blocks, options, remarks)
            origin, frames = read_frames(tables, options, remarks)
        if (first := next(frames, None)) is None:
            raise UserError("; ".join(["there are no readings", *remarks.notes()[-1:]]))
    return origin, _with_options(path, chain([first], frames), options)


def _with_options(path: str, frames: Iterator[Frame], options: LogOptions) -> Iterator[Frame]:
    unseen = set().union(*options.groups)
    with _errors_name(path):
        if not (unseen or options.power_limit):
            yield from frames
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
def _errors_name(path: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{'standard input' if path == '-' else path}: {error}") from None
