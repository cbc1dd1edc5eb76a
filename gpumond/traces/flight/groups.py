"""A run's process groups, put together from its dumps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumond.traces.flight.dump import DEFAULT, NO_ID, Counters, Dump, Progress


class Group(NamedTuple):
    name: str
    title: str
    members: Sequence[int]  # global ranks, in the order of their ranks within the group
    listed: bool  # or else the members are only those that were seen to use it
    progress: dict[int, Progress]  # of the members that have entries in it


def world_of(dumps: Mapping[int, Dump]) -> range:
    listed = {ranks for dump in dumps.values() for ranks in dump.members.values() if ranks}
    return range(max([*dumps, *map(max, listed)], default=-1) + 1)


def groups_of(dumps: Mapping[int, Dump]) -> list[Group]:
    """Groups that were split from one parent share a name, so the members are part of the key."""
    world = world_of(dumps)
    found: dict[tuple[str, Sequence[int]], dict[int, Progress]] = {}
    titles: dict[str, str] = {}
    remade = {
        (name, each.previous): each.local_id
        for dump in dumps.values()
        for name, each in dump.progress.items()
        if each.previous is not None
    }
    for rank, dump in dumps.items():
        titles |= dump.titles
        for name, progress in _current(dump, remade).items():
            members = world if name == DEFAULT else dump.members.get(name, ())
            if name.startswith("#"):  # an id, which other ranks may use for other groups
                members = (rank,)
            found.setdefault((name, members), {})[rank] = progress
    return [
        Group(name, titles[name], members or sorted(each), bool(members) and name[:1] != "#", each)
        for (name, members), each in found.items()
    ]


def _current(dump: Dump, remade: Mapping[tuple[str, int], int]) -> dict[str, Progress]:
    """A rank whose calls end where its peers made the group again has made none in the new one."""
    ended = [
        name
        for name, each in dump.progress.items()
        if each.previous is None
        and remade.get((name, each.entered), each.local_id) != each.local_id
    ]
    unused = {name: Progress(NO_ID, 0, 0, 0, dump.progress[name].gloo, {}, ()) for name in ended}
    return unused if DEFAULT in unused else dump.progress | unused


def counters_of(dump: Dump, group: Group) -> Counters | None:
    """For a member with no entry of the group: its buffer has wrapped, or only active ones are in.

    Counters go by an id that each rank gives its own groups, in the order of their making.
    Numeric names have that order too. Failing that, peers often give a group the same id.
    """
    known = {name: each.local_id for name, each in dump.progress.items()}
    ids: dict[str, int] = {}
    if len(dump.members) == len(dump.counters) and all(map(str.isdecimal, dump.members)):
        ids.update(zip(sorted(dump.members, key=int), sorted(dump.counters), strict=True))
    if ids and known.items() <= ids.items():
        local_id = ids.get(group.name, NO_ID)
    elif dump.began is not None and not group.listed:
        return None
    else:
        local_id = next(iter(group.progress.values())).local_id
    return None if local_id in known.values() else dump.counters.get(local_id)
