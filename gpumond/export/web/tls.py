"""The section tls_server_config of a web config."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from gpumond.export.web.listener import Connection

T = TypeVar("T")

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_CIPHERS = {  # of TLS 1.2, from Go's names to OpenSSL's
    f"TLS_ECDHE_{key}_WITH_{go}": f"ECDHE-{key}-{openssl}"
    for key in ("ECDSA", "RSA")
    for go, openssl in [
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
    ]
}


class Tls:
    def __init__(self, section: Mapping[str, Any], files: Mapping[str, Path]) -> None:
        def chosen(key: str, choices: Mapping[str, T], default: str) -> T:
            return _choose(key, section.get(key, default), choices)

        self._context = context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.minimum_version = chosen("min_version", _VERSIONS, "TLS12")
        context.maximum_version = chosen("max_version", _VERSIONS, "TLS13")
        if context.minimum_version > context.maximum_version:
            raise ValueError("min_version is above max_version")
        suites = section.get("cipher_suites", _CIPHERS)
        context.set_ciphers(":".join(_choose("cipher_suites", s, _CIPHERS) for s in suites))
        context.verify_mode = chosen("client_auth_type", _CLIENT_AUTH, "NoClientCert")
        self.verifies_clients = context.verify_mode != ssl.CERT_NONE
        self._allowed_names = frozenset(section.get("client_allowed_sans", ()))
        if self._allowed_names and context.verify_mode != ssl.CERT_REQUIRED:
            raise ValueError(
                "client_allowed_sans needs client_auth_type: RequireAndVerifyClientCert"
            )
        if ("client_ca_file" in files) != self.verifies_clients:
            raise ValueError("client_ca_file and a client_auth_type that verifies need each other")
        if not files.keys() >= {"cert_file", "key_file"}:
            raise ValueError("tls_server_config needs cert_file and key_file")
        try:
            context.load_cert_chain(files["cert_file"], files["key_file"], _no_passphrase)
        except OSError:
            raise ValueError(
                "cert_file and key_file are not a PEM certificate and its key"
            ) from None
        if "client_ca_file" in files:
            try:
                context.load_verify_locations(files["client_ca_file"])
            except OSError:
                raise ValueError("client_ca_file holds no PEM certificate") from None

    async def handshake(self, connection: Connection) -> bool:
        """Says whether the client has shown a certificate, which OpenSSL has then verified."""
        connection.sock = sock = self._context.wrap_socket(
            connection.sock, server_side=True, do_handshake_on_connect=False
        )
        await connection.retry(sock.do_handshake)
        if self._allowed_names:
            names: Any = (sock.getpeercert() or {}).get("subjectAltName", ())
            if self._allowed_names.isdisjoint(name for _, name in names):
                raise ConnectionRefusedError
        return self.verifies_clients and sock.getpeercert(binary_form=True) is not None


def _choose(key: str, word: str, choices: Mapping[str, T]) -> T:
    if word not in choices:
        raise ValueError(f"{key}: {word} is not supported; use one of {', '.join(choices)}")
    return choices[word]


def _no_passphrase() -> NoReturn:
    raise ValueError("key_file is encrypted, and a daemon cannot ask for its passphrase")
