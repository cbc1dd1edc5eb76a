"""What outlasts a restart. state.py has its form as JSON."""

from collections.abc import Mapping
from typing import NamedTuple

from gpumond.detect.carryover import Sighting
from gpumond.detect.hardware.xids import SeenXid
from gpumond.jobs.ledger import Account
from gpumond.model.gpu import Card, MigInstance
from gpumond.model.job import PodHold
from gpumond.model.port import KnownPort


class State(NamedTuple):
    cards: tuple[Card, ...] = ()  # of every GPU seen since the boot
    xids: tuple[SeenXid, ...] = ()
    xid_counts: Mapping[str, Mapping[int, int]] = {}  # by Card.key and code
    last_xids: Mapping[str, int] = {}  # by Card.key
    paused_until: float | None = None
    accounts: tuple[Account, ...] = ()
    findings: tuple[Sighting, ...] = ()  # those that last
    instances: Mapping[str, tuple[MigInstance, ...]] = {}  # by Card.key, without readings
    lost: bool = False  # an earlier state could not be read, and no operator has cleared that
    ports: tuple[KnownPort, ...] = ()
    pods: tuple[PodHold, ...] = ()  # so that each keeps its job, whoever answers after a restart
