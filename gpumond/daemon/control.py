"""The Unix socket through which commands reach the daemon: a line in, JSON out."""

import contextlib
import fcntl
import json
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from gpumond.daemon.state_dir import SOCKET, socket_address
from gpumond.export.web.listener import Connection, Listener
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json

TIMEOUT = 5.0
_CHANGES = "pause", "resume", "clear"


class AlreadyRunning(UserError):
    pass


class _UidSocket(socket.socket):
    def accept(self) -> tuple[socket.socket, tuple[str]]:
        """Gives the client's uid as its address, so that a full pool evicts by user."""
        sock, _ = super().accept()
        _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return sock, (str(uid),)


class Control:
    def __init__(self, folder: Path, answer: Callable[[list[str], int], Json | bytes]) -> None:
        """`answer` takes the words of a request and the client's uid."""
        self.folder, self._answer = folder, answer
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            self._lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / SOCKET).unlink(missing_ok=True)
            sock = _UidSocket(socket.AF_UNIX)
            with socket_address(folder) as address:
                sock.bind(address)
            (folder / SOCKET).chmod(0o666)
        except BlockingIOError:
            raise AlreadyRunning(f"another gpumond uses {folder}; give a --state-dir") from None
        except OSError as error:
            raise UserError(f"cannot use {folder} as --state-dir: {error.strerror}") from None
        self._listener = Listener(sock, self._handle)
        self.start = self._listener.start

    def close(self) -> None:
        self._listener.close()
        with contextlib.suppress(OSError):
            for name in SOCKET, "lock":
                (self.folder / name).unlink()
            if self.folder.name.startswith("job-"):
                self.folder.rmdir()

    async def _handle(self, connection: Connection) -> None:
        connection.set_timeout(TIMEOUT)
        request = (await connection.receive())[:256].decode(errors="replace").split()
        reply = self._reply(request, int(connection.peer))
        connection.set_timeout(TIMEOUT)
        await connection.send(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def _reply(self, request: list[str], uid: int) -> Json | bytes:
        if request and request[0] in _CHANGES and uid not in (0, os.geteuid()):
            return {"error": f"only the daemon's owner or root may {request[0]} it"}
        try:
            return self._answer(request, uid)
        except UserError as error:
            return {"error": str(error)}
