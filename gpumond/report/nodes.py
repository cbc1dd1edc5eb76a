"""Sorts files by the node that they come from, and makes one stream of frames for each node."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.job import Hold
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.overlay import overlay


class Source(NamedTuple):
    name: str  # the file's; it stands in for the node's where the file names none
    origin: Origin
    frames: Iterator[Frame]


class _File(NamedTuple):
    source: Source
    cards: tuple[Card, ...]  # of its first frame
    in_job: bool  # then its node has Slurm's name, which is sure


def by_node(sources: Sequence[Source]) -> list[tuple[Origin, Iterator[Frame]]]:
    undated = [source.name for source in sources if not source.origin.dated]
    if undated and len(undated) < len(sources):
        raise UserError(f"{undated[0]} has no dates, so it cannot be laid beside the other files")
    nodes: dict[str, list[_File]] = {}
    homes: dict[str, str] = {}  # by UUID; containers on one node each have a host name of their own
    for file in sorted(map(_open, sources), key=lambda file: file.source.origin.node is None):
        uuids = [card.uuid for card in file.cards if card.uuid]
        node = next((homes[uuid] for uuid in uuids if uuid in homes and not file.in_job), None)
        node = node or file.source.origin.node or file.source.name
        homes.update(dict.fromkeys(uuids, node))
        nodes.setdefault(node, []).append(file)
    return [
        (_origin(node if len(nodes) > 1 else files[0].source.origin.node, files), _frames(files))
        for node, files in sorted(nodes.items(), key=lambda item: (len(item[0]), item[0]))
    ]


def _open(source: Source) -> _File:
    first = list(islice(source.frames, 1))
    cards = tuple(gpu.card for frame in first for gpu in frame.gpus)
    in_job = any(frame.allocation.own_job for frame in first)
    return _File(source._replace(frames=chain(first, source.frames)), cards, in_job)


def _origin(node: str | None, files: Sequence[_File]) -> Origin:
    origins = [file.source.origin for file in files]
    command = next((origin.command for origin in origins if origin.command), None)
    return Origin(node, command, any(origin.simulated for origin in origins), origins[0].dated)


def _frames(files: Sequence[_File]) -> Iterator[Frame]:
    if len(files) == 1:
        return files[0].source.frames
    cards = _Cards([card for file in files for card in file.cards])
    return overlay([map(cards.rewrite, file.source.frames) for file in files])


class _Cards:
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
