"""Decides whose names each client sees, and logs from whom they are kept."""

import os
import socket
from collections.abc import Callable

from structlog.typing import FilteringBoundLogger

from gpumond.daemon.config import Config
from gpumond.export.names import ALL_NAMES, NO_NAMES, View
from gpumond.export.settings import client_address
from gpumond.host.sockets import peer_uid
from gpumond.jobs.owners import UserNames
from gpumond.jobs.scheduler import hides_jobs
from gpumond.model.snapshot import Json
from gpumond.wording import names

MAX_LOGGED = 16  # clients of each kind, so that a scan of the network cannot fill the log


class Access:
    def __init__(self, config: Callable[[], Config], log: FilteringBoundLogger) -> None:
        self._config, self._log = config, log
        self._user_names = UserNames()
        self._remote: list[str] = []  # the addresses that got no names
        self._local: list[str] = []
        # Read here too, since the jobs of the state file are served before the first poll.
        self.jobs_are_private = hides_jobs(config().jobs)

    def over_http(self, sock: socket.socket, peer: str, authenticated: bool) -> View:
        """Goes by the connection alone: any client can write a header such as X-Forwarded-For."""
        config, address = self._config(), client_address(peer)
        if config.metrics.hide_users:
            return NO_NAMES
        if authenticated or any(address in network for network in config.web.trusted_clients):
            return ALL_NAMES
        if not address.is_loopback:
            self._log_once(self._remote, str(address), names.UNTRUSTED, names.TRUST)
            return NO_NAMES
        view = self.of_user(peer_uid(sock)) if self.jobs_are_private else ALL_NAMES
        if not view.everyone:
            client = f"local user {view.user or '(unknown)'}"
            self._log_once(self._local, client, names.PRIVATE_JOBS, names.AUTHENTICATE)
        return view

    def of_user(self, uid: int | None) -> View:
        if not self.jobs_are_private or uid in (0, os.geteuid()):
            return ALL_NAMES
        return NO_NAMES if uid is None else View(uid=uid, user=self._user_names.get(uid))

    def in_textfile(self) -> View:
        """Every user can read that file."""
        if not self.jobs_are_private:
            return ALL_NAMES
        self._log_once(self._local, "textfile", names.PRIVATE_TEXTFILE, names.AUTHENTICATE)
        return NO_NAMES

    def reloaded(self) -> None:
        self._remote, self._local = [], []

    def describe(self, authenticates: bool) -> Json:
        """For `doctor`, which may not have been given the daemon's configuration."""
        config = self._config()
        return {
            "hide_users": config.metrics.hide_users,
            "listen_address": config.web.listen_address,
            "authenticates": authenticates,
            "trusted_clients": list(map(str, config.web.trusted_clients)),
            "textfile": config.textfile is not None,
            "jobs_are_private": self.jobs_are_private,
            "untrusted_clients": list(self._remote),
        }

    def _log_once(self, logged: list[str], client: str, problem: str, fix: str) -> None:
        if client not in logged and len(logged) < MAX_LOGGED:
            logged.append(client)
            self._log.warning("names are hidden", client=client, problem=problem, fix=fix)
