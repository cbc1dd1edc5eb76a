"""Reads any log or recording as frames."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

from gpumond.history.lines import Block, read_blocks
from gpumond.history.logs.formats import read_tables
from gpumond.history.logs.frames import allocate, read_frames
from gpumond.history.logs.nodes import Tables, by_node
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.recording import is_recording
from gpumond.model.errors import UserError
from gpumond.model.readings import LIMIT
from gpumond.model.snapshot import Frame, Origin, each_poll
from gpumond.model.text import gpu_names

Log = tuple[Origin, Iterator[Frame]]
_MAX_LISTED = 50


def read_log(path: str, options: LogOptions, remarks: Remarks | None = None) -> Log:
    """There is at least one frame. UserError may come now, or while the frames are read."""
    remarks = remarks or Remarks()
    nodes = read_nodes(path, options, remarks)
    if len(nodes) > 1:
        with _errors_name(path):
            problem = f"the log holds {len(nodes)} nodes: {_listed(nodes)}; choose one with --node"
            raise UserError(f"{problem}, or give the file to `gpumond report`")
    return nodes.popitem()[1](remarks)


def read_nodes(
    path: str, options: LogOptions, remarks: Remarks
) -> dict[str, Callable[[Remarks], Log]]:
    """A function that reads each node, by its name. Each of several can be called again."""
    with _errors_name(path):
        blocks = read_blocks(path, remarks)
        if (head := next(blocks, None)) is None or head.text.isspace():
            raise UserError("the file is empty")
        blocks = chain([head], blocks)
        if is_recording(head.text.partition("\n")[0]):
            return {"": partial(_read_recording, path, blocks, options)}
        nodes = by_node(read_tables(blocks, options, remarks), remarks)
        if options.node and [*nodes] != [""]:
            if options.node not in nodes:
                problem = f"no row is of node {options.node}; there are rows of {_listed(nodes)}"
                raise UserError(problem)
            nodes = {options.node: nodes[options.node]}
    return {
        node: partial(
            _read_node, f"{path}: node {node}" if len(nodes) > 1 else path, node, tables, options
        )
        for node, tables in nodes.items()
    }


def _listed(nodes: Iterable[str]) -> str:
    names = sorted(nodes, key=lambda name: (len(name), name))
    return ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED)


def _read_recording(
    path: str, blocks: Iterator[Block], options: LogOptions, remarks: Remarks
) -> Log:
    from gpumond.history.recording.reader import read_recording  # msgspec is slow to import

    with _errors_name(path):
        origin, frames = read_recording(chain.from_iterable(map(Block.lines, blocks)), remarks)
        if options.groups:
            frames = (
                f._replace(allocation=allocate({g.card: "" for g in f.gpus}, options.groups))
                for f in frames
            )
        return origin, _with_options(path, _started(frames, remarks), options)


def _read_node(path: str, node: str, tables: Tables, options: LogOptions, remarks: Remarks) -> Log:
    with _errors_name(path):
        origin, frames = read_frames(tables(), node or options.node, options, remarks)
        return origin, _with_options(path, _started(frames, remarks), options)


def _started(frames: Iterator[Frame], remarks: Remarks) -> Iterator[Frame]:
    if (first := next(frames, None)) is None:
        raise UserError("; ".join(["there are no readings", *remarks.notes()[-1:]]))
    return chain([first], frames)


def _with_options(path: str, frames: Iterator[Frame], options: LogOptions) -> Iterator[Frame]:
    unseen = set().union(*options.groups)
    with _errors_name(path):
        if not (unseen or options.power_limit):
            yield from frames
        for frame in each_poll(frames) if options.power_limit else frames:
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
