"""What happens on the simulated node."""

from typing import Literal, NamedTuple


class Role(NamedTuple):
    """How a GPU spends its time: working, spinning while it waits, and for the rest asleep."""

    works: float = 0
    spins: float = 0
    trouble: Literal["lost", "hot", "link", "xid"] | None = None


class DemoJob(NamedTuple):
    id: str
    user: str
    account: str
    gpus: tuple[int, ...]
    instance: int | None = None  # of MIG


class Scenario(NamedTuple):
    """Every held GPU works at first. Some minutes before the daemon starts, `roles` take over."""

    jobs: tuple[DemoJob, ...]
    roles: dict[int, Role] = {}


WORKS, WAITS, STALLS = Role(0.98), Role(0.45, 0.55), Role(0.45)


def _whole_node(usual: Role, odd: dict[int, Role] | None = None) -> Scenario:
    job = DemoJob("4242", "demo1", "language", tuple(range(8)))
    return Scenario((job,), dict.fromkeys(range(8), usual) | (odd or {}))


_TWO_JOBS = (
    DemoJob("4242", "demo1", "language", (0, 1, 2, 3)),
    DemoJob("4243", "demo2", "vision", (4, 5)),
)

SCENARIOS = {
    "mixed": Scenario(
        (*_TWO_JOBS, DemoJob("4250", "demo3", "biology", (6,))),
        {0: WAITS, 1: WAITS, 2: STALLS, 3: WAITS},
    ),
    "healthy": _whole_node(WORKS),
    "mismatch": _whole_node(WAITS, {5: STALLS}),
    "straggler": _whole_node(WAITS, {5: WORKS}),
    "hang": _whole_node(Role(0, 1), {5: Role()}),
    "waiting": _whole_node(WAITS),  # for another node
    "slow": _whole_node(WORKS),  # the node that the others wait for
    "faults": Scenario(
        _TWO_JOBS,
        {
            1: Role(0.98, trouble="link"),
            4: Role(0.98, trouble="hot"),
            6: Role(trouble="xid"),
            7: Role(trouble="lost"),
        },
    ),
    "shared": Scenario(
        (
            DemoJob("4242", "demo1", "language", (0, 1, 2, 3)),
            DemoJob("4243", "demo2", "vision", (4,)),
            DemoJob("4244", "demo3", "biology", (4,)),
            DemoJob("4245", "demo2", "vision", (7,), instance=1),
            DemoJob("4246", "demo3", "biology", (7,), instance=2),
        ),
        {0: WAITS, 1: WAITS, 2: STALLS, 3: WAITS},
    ),
}
