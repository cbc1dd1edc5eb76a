"""Who listens on a TCP port of this machine, and which user is at a connection's other end."""

import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gpumond.host.procfs import Procfs, entries, read

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_LISTENING = 10
_ANY = 0xFFFFFFFF
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16s 4xII")  # nlmsghdr, inet_diag_req_v2
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")  # nlmsghdr, inet_diag_msg


class ListeningSocket(NamedTuple):
    host: str
    inode: str


def peer_uid(sock: socket.socket) -> int | None:
    """None if the kernel does not say. One lookup, where /proc/net/tcp would list every socket."""
    try:
        ends = sock.getpeername(), sock.getsockname()
        ports = struct.pack("!HH", *(end[1] for end in ends))
        hosts = (socket.inet_pton(sock.family, end[0]) for end in ends)
        header = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _REQUEST
        kind = sock.family, socket.IPPROTO_TCP, _ANY
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_QUESTION.pack(*header, *kind, ports, *hosts, _ANY, _ANY))
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
        message_type, state, uid, inode = _ANSWER.unpack_from(answer)
    except (OSError, struct.error):
        return None
    # A socket that its process has closed has no inode, and reads as root's. With no match, the
    # kernel may answer with a socket that listens on the peer's port.
    is_peer = message_type == _SOCK_DIAG_BY_FAMILY and state != _LISTENING and inode
    return int(uid) if is_peer else None


def listeners(procfs: Procfs, port: int) -> Iterator[ListeningSocket]:
    for table, loopback in ("tcp", "127.0.0.1"), ("tcp6", "::1"):
        for row in (read(f"{procfs.root}/self/net/{table}", 2**24) or "").splitlines()[1:]:
            cells = row.split()
            listens = len(cells) > 9 and int(cells[3], 16) == _LISTENING
            if listens and cells[1].endswith(f":{port:04X}"):
                words = re.findall("[0-9A-F]{8}", cells[1])  # each in the machine's byte order
                packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words)
                address = ipaddress.ip_address(packed)
                host = loopback if address.is_unspecified else str(address)
                yield ListeningSocket(host, cells[9])


def inodes_held(procfs: Procfs, pids: Iterable[int]) -> set[str]:
    """Of the sockets that these processes have open."""
    targets = []
    for pid in pids:
        for entry in entries(f"{procfs.root}/{pid}/fd") or ():
            with suppress(OSError):
                targets.append(os.readlink(entry.path))  # noqa: PTH115
    return {target[8:-1] for target in targets if target.startswith("socket:[")}
