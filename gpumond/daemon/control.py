"""The Unix socket through which commands reach the daemon: a line in, JSON out."""

import contextlib
import fcntl
import json
import os
import socket
import struct
from pathlib import Path
from typing import Any, Protocol

from gpumond.daemon.state_dir import SOCKET, socket_address
from gpumond.export.web.listener import Connection, Listener
from gpumond.model.errors import UserError

TIMEOUT = 5.0
LONGEST_PAUSE = 86400


class AlreadyRunning(UserError):
    pass


class Controlled(Protocol):
    def status_json(self, uid: int) -> bytes: ...
    def access(self) -> dict[str, Any]: ...
    def pause(self, seconds: float) -> bool: ...
    def resume(self) -> None: ...
    def clear(self, gpu: str) -> dict[str, Any]: ...


class _UidSocket(socket.socket):
    def accept(self) -> tuple[socket.socket, tuple[str]]:
        """Gives the client's uid as its address, so that a full pool evicts by user."""
        sock, _ = super().accept()
        _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return sock, (str(uid),)


class Control:
    def __init__(self, folder: Path, daemon: Controlled) -> None:
        self.folder, self._daemon = folder, daemon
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

    def start(self) -> None:
        self._listener.start()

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
        if request == ["status"]:
            reply = self._daemon.status_json(int(connection.peer))
        else:
            reply = json.dumps(self._answer(request, int(connection.peer))).encode()
        connection.set_timeout(TIMEOUT)
        await connection.send(reply)

    def _answer(self, request: list[str], uid: int) -> dict[str, Any]:
        match request:
            case ["pause" | "resume" | "clear", *_] if uid not in (0, os.geteuid()):
                return {"error": f"only the daemon's owner or root may {request[0]} it"}
            case ["pause", seconds] if seconds.isdecimal() and 0 < int(seconds) <= LONGEST_PAUSE:
                return {"released": self._daemon.pause(int(seconds))}
            case ["access"]:
                return self._daemon.access()
            case ["resume"]:
                self._daemon.resume()
                return {}
            case ["clear", gpu]:
                try:
                    return self._daemon.clear(gpu)
                except UserError as error:
                    return {"error": str(error)}
        return {"error": "the daemon does not know this request"}
