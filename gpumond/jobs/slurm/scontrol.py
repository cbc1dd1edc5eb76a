"""Reads `scontrol show job -d`, which prints a job's name, comment and paths raw.

Such text can imitate any line, or a whole record. But scontrol writes times in the format that
SLURM_TIME_FORMAT sets, so a secret there marks lines that no user wrote. Between a record's
last time and its allocation there is no free text.
"""

import re
from typing import NamedTuple

from gpumond.jobs.slurm.hostlist import expand, numbers

_USER = re.compile(r"^   UserId=(\S*)\(([0-9]{1,10})\) ", re.MULTILINE)
_ACCOUNT = re.compile(r"^   Priority=\S+ Nice=\S+ Account=(\S*)", re.MULTILINE)
_PARTITION = re.compile(r"^   Partition=(\S*)", re.MULTILINE)
_BLOCK = re.compile(r"^   JOB_GRES=(.*)\n((?:     Nodes=.*\n)*)", re.MULTILINE)
_NODES = re.compile(r"^     Nodes=(\S+) CPU_IDs=(\S*) Mem=\S* GRES=(.*)", re.MULTILINE)
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(?:gpu|shard|mps)(?=[:=(,]|$)[^(,]*(?:\(([^()]*)\))?")
# These come before the job's name, which is the first free text.
_ARRAY = re.compile(r"JobId=[0-9]+ ArrayJobId=([0-9]{1,10}) ArrayTaskId=([0-9]{1,10}) ")
_HETEROGENEOUS = re.compile(r"JobId=[0-9]+ HetJobId=([0-9]{1,10}) HetJobOffset=([0-9]{1,10}) ")
_SHARE = re.compile(r"([0-9]+)/[0-9]+")


class JobOwner(NamedTuple):
    user: str
    uid: int
    account: str


class JobRecord(NamedTuple):
    owner: JobOwner | None  # None if the job's name or comment forges these fields
    partition: str
    gpus: tuple[int, ...] | None  # positions in slurmd's list; None if Slurm does not give them
    cpus: int | None = None  # how many it has here
    alias: str = ""  # 4_0 or 4+1
    spans_nodes: bool | None = None


def records(text: str, job_id: str, node: str, secret: str) -> list[JobRecord]:
    """The records that claim this id and have an allocation here. The true one is among them.

    There are several only if the id is that of an array or a heterogeneous job, whose parts are
    all printed, and one of them imitates the start of a record.
    """
    mark = secret if secret in text else ""  # a site's wrapper may drop the variable
    head, *bodies = re.split(rf"^   SubmitTime={mark}", text, flags=re.MULTILINE)
    found = []
    for position, body in enumerate(bodies):
        trusted, _, tail = body[body.rfind(mark) if mark else 0 :].partition("\n   MinCPUsNode=")
        start = re.compile(rf"^JobId={re.escape(job_id)} ", re.MULTILINE)
        claimed = start.search(head) if position else start.match(head, max(0, head.find("JobId=")))
        if claimed and (record := _record(head[claimed.start() :], trusted + "\n", node)):
            found.append(record)
        head = tail
    return found


def _record(head: str, trusted: str, node: str) -> JobRecord | None:
    blocks = _BLOCK.findall(trusted)
    if len(blocks) != 1:
        return None
    total, rows = blocks[0]
    here = (rest for nodes, *rest in _NODES.findall(rows) if node in expand(nodes))
    cpu_ids, gres = next(here, (None, ""))
    if cpu_ids is None or (_GRES.search(total) and "   JobState=COMPLETING " in head and not gres):
        return None
    users, accounts = set(_USER.findall(head)), set(_ACCOUNT.findall(head))
    owner = None
    if len(users) == 1 and len(accounts) == 1:
        user, uid = users.pop()
        owner = JobOwner(user, int(uid), plain(accounts.pop()))
    partition = _PARTITION.search(trusted)
    cpus = len(numbers(cpu_ids)) or None
    name = plain(partition[1]) if partition else ""
    spans = any(nodes != node for nodes, *_ in _NODES.findall(rows))
    # The other parts of a heterogeneous job may be anywhere.
    unsure = not spans and _HETEROGENEOUS.match(head)
    return JobRecord(owner, name, _positions(gres), cpus, _alias(head), None if unsure else spans)


def _alias(head: str) -> str:
    if task := _ARRAY.match(head):
        return "_".join(task.groups())
    return "+".join(part.groups()) if (part := _HETEROGENEOUS.match(head)) else ""


def plain(value: str) -> str:
    return "" if value == "(null)" else value[:128]


def _positions(gres: str) -> tuple[int, ...] | None:
    positions = []
    for detail in _GRES.findall(gres.strip()):
        if detail.startswith("IDX:") and (listed := numbers(detail.removeprefix("IDX:"))):
            positions += listed
        elif shares := _SHARE.findall(detail):  # from 23.11: held/total of every GPU, shared or not
            positions += [position for position, share in enumerate(shares) if share.strip("0")]
        else:
            return None
    return tuple(positions)
