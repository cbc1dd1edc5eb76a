"""The web config file of Prometheus's exporters. Unsupported keys are errors."""

import re
import stat
from pathlib import Path
from typing import Any

import structlog
import webencodings
import yaml

from gpumond.export.web.messages import Policy
from gpumond.model.errors import UserError

MAX_FILE_BYTES = 2**16

_FILES = ("cert_file", "key_file", "client_ca_file")
_HEADERS = (
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
)
_SHAPE = {  # `dict` is a mapping of any names to text
    "tls_server_config": {
        **dict.fromkeys([*_FILES, "client_auth_type", "min_version", "max_version"], str),
        "client_allowed_sans": list,
        "cipher_suites": list,
    },
    "http_server_config": {"http2": str, "headers": dict.fromkeys(_HEADERS, str)},
    "basic_auth_users": dict,
}


class WebConfig:
    """Follows the file and the certificates that it names, so that they rotate with no restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._policy = Policy()
        self._stamps: dict[Path, object] = {}
        self._load()

    def policy(self) -> Policy:
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            try:
                self._load()
            except UserError as error:
                structlog.get_logger().error("kept the old web config", problem=str(error))
            else:
                structlog.get_logger().info("web config reloaded", path=str(self._path))
        return self._policy

    def _load(self) -> None:
        self._stamps = {}
        try:
            policy = self._build(parse(self._read(self._path)))
            # A file that is caught half written must not turn security off.
            if self._policy.tls and not policy.tls:
                raise ValueError("turning TLS off takes a restart")
            if self._policy.passwords and not policy.passwords:
                raise ValueError("turning passwords off takes a restart")
        except ValueError as error:
            raise UserError(f"web config {self._path}: {error}") from None
        self._policy = policy

    def _read(self, path: Path) -> bytes:
        self._stamps[path] = _stamp(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError(f"{path} is not a regular file")
            with path.open("rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None

    def _build(self, sections: dict[str, Any]) -> Policy:
        http = _given(sections.get("http_server_config"))
        if http.get("http2", "false").lower() not in ("false", "no", "off"):
            raise ValueError("http_server_config.http2 is not supported; only false is")
        policy = Policy(headers=_given(http.get("headers")))
        if sections.get("tls_server_config"):  # even if a template has left its values blank
            from gpumond.export.web.tls import Tls

            section = _given(sections["tls_server_config"])
            files = {key: self._path.parent / section[key] for key in _FILES if key in section}
            for path in files.values():
                self._read(path)  # OpenSSL would not say which one it cannot open
            policy = policy._replace(tls=Tls(section, files))
        if users := sections.get("basic_auth_users"):
            from gpumond.export.web.passwords import Passwords

            old, new = self._policy.passwords, Passwords(users)
            policy = policy._replace(passwords=old if old and old.hashes == new.hashes else new)
        return policy


def parse(data: bytes) -> dict[str, Any]:
    """The sections, with every scalar as text. Raises ValueError."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("it may be 64 KiB at most")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its full text would quote the line, hash and all
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError):
        raise ValueError("it is not YAML in UTF-8 or UTF-16") from None
    return {} if root is None or _is_null(root) else _mapping(root, _SHAPE, "")


def _mapping(node: yaml.Node, shape: Any, place: str) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"{place.rstrip('.') or 'the file'} must hold keys and values")
    values: dict[str, Any] = {}
    for key_node, value in node.value:
        key = _text(key_node, f"a key of {place.rstrip('.') or 'the file'}")
        if key in values:
            raise ValueError(f"{place}{key} is given twice")
        if shape is dict:  # a user with no hash is an error, not one user fewer
            values[key] = _text(value, place + key)
        elif key not in shape:
            raise ValueError(f"{place}{key} is not supported; these are: {', '.join(shape)}")
        else:
            values[key] = None if _is_null(value) else _value(value, shape[key], place + key)
    return values


def _value(node: yaml.Node, shape: Any, place: str) -> Any:
    if shape is str:
        return _text(node, place)
    if shape is not list:
        return _mapping(node, shape, f"{place}.")
    if not isinstance(node, yaml.SequenceNode):
        raise ValueError(f"{place} must be a list")
    return [_text(item, f"an item of {place}") for item in node.value]


def _text(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode) or re.search(
        r"[\x00-\x1f\x7f\ud800-\udfff]", text := str(node.value).strip()
    ):
        raise ValueError(f"{place} must be one line of text")
    return text


def _given(section: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (section or {}).items() if value}


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
