"""The site's policy: which jobs are warned of and ended, and when."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gpumond.daemon.layers import read_toml
from gpumond.model.errors import UserError
from gpumond.model.job import Ending, JobPart, ScheduledJob
from gpumond.model.settings import duration

VERSION = 1
LEAST_NOTICE = 10.0

Trouble = Literal["hang", "idle"]
Names = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
ACTIONS = "cancel", "requeue", "requeue-or-cancel"


class Seconds(float):
    """A duration, which the file gives with its unit."""


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Limits(_Table, frozen=True):
    warn_after: Seconds
    end_after: Seconds | None = None
    action: str | None = None

    def __post_init__(self) -> None:
        if self.action not in (None, *ACTIONS):
            raise ValueError(f"expected cancel, requeue or requeue-or-cancel, not {self.action!r}")
        if (self.end_after is None) != (self.action is None):
            raise ValueError("give both end_after and action, or neither")
        if self.action and self.notice < LEAST_NOTICE:
            raise ValueError(f"end_after must be at least {LEAST_NOTICE:g}s more than warn_after")

    @property
    def notice(self) -> float:
        """How long the owner has after the warning, however late that was sent."""
        return self.end_after - self.warn_after if self.end_after else 0

    def ending(self, job: ScheduledJob) -> Ending | None:
        if self.action in ("requeue", "requeue-or-cancel") and job.requeueable:
            return "requeue"
        return "cancel" if self.action in ("cancel", "requeue-or-cancel") else None


class Rule(_Table, frozen=True):
    partitions: Names | None = None
    qos: Names | None = None
    accounts: Names | None = None
    hang: Limits | None = None
    idle: Limits | None = None

    def __post_init__(self) -> None:
        _check_names(self.partitions, self.qos, self.accounts)

    def covers(self, part: JobPart) -> bool:
        asked = (
            (self.partitions, part.partition),
            (self.qos, part.qos),
            (self.accounts, part.account),
        )
        return all(names is None or _among(name, names) for names, name in asked)


class Exempt(_Table, frozen=True):
    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_names(self.users, self.accounts, self.qos, self.partitions)

    def covers(self, job: ScheduledJob) -> bool:
        return _among(job.user, self.users) or any(
            _among(part.account, self.accounts)
            or _among(part.qos, self.qos)
            or _among(part.partition, self.partitions)
            for part in job.parts
        )


class Mail(_Table, frozen=True):
    sender: str
    domain: str
    host: str = "localhost"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 25
    starttls: bool = False

    def __post_init__(self) -> None:
        _check(r"[\w.+-]+@[\w.-]+", self.sender, "a mail address")
        _check(r"[\w.-]+", self.domain, "a domain such as example.org")
        _check(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*", self.host, "a host with no port")


class Policy(_Table, frozen=True):
    most_ended: Annotated[int, msgspec.Meta(ge=0, le=100)] = 3  # in any one hour
    quiet: Seconds = Seconds(300)  # with no sign of writing
    mail: Mail | None = None
    exempt: Exempt = msgspec.field(default_factory=Exempt)
    rule: tuple[Rule, ...] = ()

    def limits(self, job: ScheduledJob, trouble: Trouble) -> Limits | None:
        """The first rule that fits decides. A job's parts must all have the same limits."""
        rules = (next((r for r in self.rule if r.covers(part)), Rule()) for part in job.parts)
        found = {rule.hang if trouble == "hang" else rule.idle for rule in rules}
        return found.pop() if len(found) == 1 else None


def load(path: Path) -> Policy:
    table = read_toml(path)
    if (version := table.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise UserError(f"{path}: this gpumond reads version {VERSION}, not {version}")
    try:
        return msgspec.convert(_respelled(table), Policy, dec_hook=_duration)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from None


def _respelled(value: Any) -> Any:
    """As in the daemon's file, a key may have hyphens in place of underscores."""
    if isinstance(value, dict):
        table = {key.replace("-", "_"): _respelled(inner) for key, inner in value.items()}
        if len(table) < len(value):
            raise msgspec.ValidationError(f"a key is given twice among {', '.join(value)}")
        return table
    return list(map(_respelled, value)) if isinstance(value, list) else value


def _duration(_: type, value: object) -> Seconds:
    # Slurm's bare numbers are minutes and gpumond's are seconds, and a mix-up would end jobs.
    if not isinstance(value, str) or not value.strip()[-1:].isalpha():
        raise ValueError(f'expected a duration with its unit, such as "30m", not {value!r}')
    return Seconds(duration("10s", "30d")(value))


def _check_names(*lists: tuple[str, ...] | None) -> None:
    """A list in one string, or a pattern, would silently exempt nobody."""
    for name in (name for names in lists for name in names or ()):
        _check(r"[^\s,;*?]+", name, "one name in each string, with no wildcard")


def _check(pattern: str, text: str, expected: str) -> None:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError(f"expected {expected}, not {text!r}")


def _among(name: str, names: tuple[str, ...]) -> bool:
    return name.lower() in map(str.lower, names)  # Slurm lowers the names of accounts and QOS


SHIPPED = Policy(rule=(Rule(hang=Limits(Seconds(600)), idle=Limits(Seconds(3600))),))
