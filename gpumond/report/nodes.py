"""Sorts files by the node that they come from, and makes one stream of frames for each node."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.job import Hold
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.overlay import overlay


class InputFile(NamedTuple):
    name: str  # the file's; it stands in for the node's where the file names none
    origin: Origin
    frames: Iterator[Frame]


class _PeekedFile(NamedTuple):
    input: InputFile
    cards: tuple[Card, ...]  # of its first frame
    in_job: bool  # if so, its node name is Slurm's and can be trusted


def by_node(inputs: Sequence[InputFile]) -> list[tuple[Origin, Iterator[Frame]]]:
    undated = [each.name for each in inputs if not each.origin.dated]
    if undated and len(undated) < len(inputs):
        raise UserError(f"{undated[0]} has no dates, so it cannot be laid beside the other files")
    nodes: dict[str, list[_PeekedFile]] = {}
    node_of_uuid: dict[str, str] = {}  # containers on one node each have their own host name
    for file in sorted(map(_peek, inputs), key=lambda file: file.input.origin.node is None):
        uuids = [card.uuid for card in file.cards if card.uuid]
        node = next(
            (node_of_uuid[uuid] for uuid in uuids if uuid in node_of_uuid and not file.in_job), None
        )
        node = node or file.input.origin.node or file.input.name
        node_of_uuid.update(dict.fromkeys(uuids, node))
        nodes.setdefault(node, []).append(file)
    return [
        (_origin(node if len(nodes) > 1 else files[0].input.origin.node, files), _frames(files))
        for node, files in sorted(nodes.items(), key=lambda item: (len(item[0]), item[0]))
    ]


def _peek(file: InputFile) -> _PeekedFile:
    first = list(islice(file.frames, 1))
    cards = tuple(gpu.card for frame in first for gpu in frame.gpus)
    in_job = any(frame.allocation.own_job for frame in first)
    return _PeekedFile(file._replace(frames=chain(first, file.frames)), cards, in_job)


def _origin(node: str | None, files: Sequence[_PeekedFile]) -> Origin:
    origins = [file.input.origin for file in files]
    command = next((origin.command for origin in origins if origin.command), None)
    return Origin(node, command, any(origin.simulated for origin in origins), origins[0].dated)


def _frames(files: Sequence[_PeekedFile]) -> Iterator[Frame]:
    if len(files) == 1:
        return files[0].input.frames
    cards = _CardNumbering([card for file in files for card in file.cards])
    return overlay([map(cards.rewrite, file.input.frames) for file in files])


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
