"""The syntax that slurm.conf, gres.conf and cgroup.conf share."""

import re
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 2**24
MAX_INCLUDE_DEPTH = 4

Line = dict[str, str]  # keys in lower case, in the order written

_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


def decode(data: bytes) -> str:
    import webencodings  # a node without Slurm never needs it

    text, _ = webencodings.decode(data, webencodings.UTF8)
    return re.sub(r"\r\n?", "\n", text)


def read_conf(path: Path, cluster: str = "", depth: int = 0) -> Iterator[Line]:
    """The lines of a file and of those it includes. One that cannot be read has none."""
    try:
        with path.open("rb") as file:
            text = decode(file.read(MAX_FILE_BYTES))
    except (OSError, ValueError):
        return
    for line in re.sub(r"\\[ \t]*\n", "", _COMMENT.sub("", text)).split("\n"):
        if include := _INCLUDE.match(line):
            if depth < MAX_INCLUDE_DEPTH:
                name = include[1].replace("%c", cluster)
                yield from read_conf(path.parent / name, cluster, depth + 1)
        elif pairs := {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}:
            cluster = pairs.get("clustername", cluster).lower()
            yield pairs
