"""Which user of this machine is at the other end of a TCP connection."""

import socket
import struct

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_LISTENING = 10
_ANY = 0xFFFFFFFF
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16s 4xII")  # nlmsghdr, inet_diag_req_v2
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")  # nlmsghdr, inet_diag_msg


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
    return (
        int(uid) if message_type == _SOCK_DIAG_BY_FAMILY and state != _LISTENING and inode else None
    )
