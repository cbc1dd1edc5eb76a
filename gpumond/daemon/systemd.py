"""systemd's notify protocol, as in sd_notify(3)."""

import contextlib
import os
import socket


def notify(message: str) -> None:
    """Sends READY=1, WATCHDOG=1 and the like. Never blocks, and does nothing outside systemd."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
