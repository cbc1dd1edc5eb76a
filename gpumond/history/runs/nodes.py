"""Sorts files by the node that they come from, and makes one stream of frames for each node."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

from gpumond.history.runs.names import short_names
from gpumond.history.runs.overlay import overlay
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.job import Hold
from gpumond.model.snapshot import Frame, Origin, each_poll


class InputFile(NamedTuple):
    name: str  # the file's; it stands in for the node's where the file names none
    origin: Origin
    frames: Iterator[Frame]
    first: Frame = Frame(0, ())  # once `by_node` has looked at it


def by_node(inputs: Sequence[InputFile]) -> list[tuple[Origin, Iterator[Frame]]]:
    undated = [each.name for each in inputs if not each.origin.dated]
    if undated and len(undated) < len(inputs):
        raise UserError(f"{undated[0]} has no dates, so it cannot be laid beside the other files")
    nodes: dict[str, list[InputFile]] = {}
    node_of_uuid: dict[str, str] = {}  # containers on one node each have their own host name
    short = short_names(each.name for each in inputs)
    for file in sorted(map(_peek, inputs), key=lambda file: file.origin.node is None):
        uuids = [gpu.card.uuid for gpu in file.first.gpus if gpu.card.uuid]
        node = next((node_of_uuid[uuid] for uuid in uuids if uuid in node_of_uuid), None)
        if not node or file.first.allocation.own_job:  # in a job, the name is Slurm's and is right
            node = file.origin.node or short[file.name]
        node_of_uuid.update(dict.fromkeys(uuids, node))
        nodes.setdefault(node, []).append(file)
    return [
        _one_stream(node if len(nodes) > 1 else files[0].origin.node, files)
        for node, files in sorted(nodes.items(), key=lambda item: (len(item[0]), item[0]))
    ]


def _peek(file: InputFile) -> InputFile:
    first = next(file.frames, None)
    return file._replace(frames=chain([first], file.frames), first=first) if first else file


def _one_stream(node: str | None, files: Sequence[InputFile]) -> tuple[Origin, Iterator[Frame]]:
    origins = [file.origin for file in files]
    command = next((origin.command for origin in origins if origin.command), None)
    origin = Origin(node, command, any(each.simulated for each in origins), origins[0].dated)
    if len(files) == 1:
        return origin, files[0].frames
    cards = _CardNumbering([gpu.card for file in files for gpu in file.first.gpus])
    return origin, overlay([map(cards.rewrite, each_poll(file.frames)) for file in files])


class _CardNumbering:
    """One card for each GPU of a node, whatever each file calls it.

    A task that Slurm confines to one GPU calls it GPU 0, and a log may have no UUIDs.
    """

    def __init__(self, cards: Sequence[Card]) -> None:
        named = {card.uuid: card for card in cards if card.uuid}.values()
        self._by_minor = len({card.index for card in named}) < len(named)
        self._known: dict[str, Card] = {}
        for card in sorted(named, key=lambda card: card.pci_bus_id or ""):
            self._card(card)

    def rewrite(self, frame: Frame) -> Frame:
        gpus = tuple(gpu._replace(card=self._card(gpu.card)) for gpu in frame.gpus)
        jobs = tuple(
            job._replace(holds=tuple(map(self._hold, job.holds))) for job in frame.allocation.jobs
        )
        return frame._replace(gpus=gpus, allocation=frame.allocation._replace(jobs=jobs))

    def _hold(self, hold: Hold) -> Hold:
        return hold._replace(gpu=self._known[hold.gpu].key) if hold.gpu in self._known else hold

    def _card(self, card: Card) -> Card:
        if card.key not in self._known:
            taken = {known.index: known for known in self._known.values()}
            if card.uuid is None and card.index in taken:
                self._known[card.key] = taken[card.index]
            else:
                wanted = card.minor if self._by_minor and card.minor is not None else card.index
                index = next(n for n in chain([wanted], count()) if n not in taken)
                self._known[card.key] = card._replace(index=index)
        return self._known[card.key]
