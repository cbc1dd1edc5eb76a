"""Asks the kubelet's pod-resources API. One gRPC call is too little to load grpcio for."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h2.connection
import h2.events
import h2.exceptions

from gpumond.jobs.kubernetes.devices import DRA_DRIVER, Device, is_gpu

SECONDS = 10.0  # for the whole call
MOST_BYTES = 2**25
_HEADERS = [
    (":method", "POST"),
    (":scheme", "http"),
    (":authority", "localhost"),
    (":path", "/v1.PodResourcesLister/List"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
]
_PREFIX = 5  # before each gRPC message: whether it is compressed, and its length


class PodName(NamedTuple):
    namespace: str
    name: str


Listing = dict[PodName, frozenset[Device]]  # also the pods that have no GPU


class KubeletError(Exception):
    """Its text says why."""


def list_pods(path: Path) -> Listing:
    try:
        return decode(_call(path))
    except (OSError, h2.exceptions.H2Error) as error:
        raise KubeletError(f"no answer at {path}: {error}") from None
    except (ValueError, IndexError) as error:
        raise KubeletError(f"cannot read the reply from {path}: {error}") from None


def _call(path: Path) -> memoryview:
    http, body, headers = h2.connection.H2Connection(), bytearray(), dict[bytes, bytes]()
    http.initiate_connection()
    http.send_headers(1, _HEADERS)
    http.send_data(1, bytes(_PREFIX), end_stream=True)
    for event in _events(path, http):
        if isinstance(event, h2.events.DataReceived):
            body += event.data
            if len(body) > _PREFIX + MOST_BYTES:
                raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
            http.acknowledge_received_data(event.flow_controlled_length, 1)
        elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            headers.update(event.headers)
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            break
    if (status := headers.get(b"grpc-status", b"none")) != b"0":
        said = (status + b" " + headers.get(b"grpc-message", b""))[:200].decode(errors="replace")
        raise KubeletError(f"{path} refuses, with the gRPC status {said.strip()!a}")
    if body[:_PREFIX] != (len(body) - _PREFIX).to_bytes(_PREFIX, "big", signed=True):
        raise ValueError("it is not one whole message")
    return memoryview(body)[_PREFIX:]


def _events(path: Path, http: h2.connection.H2Connection) -> Iterator[h2.events.Event]:
    """Each call connects anew, since a kubelet that restarts makes a new socket."""
    deadline = time.monotonic() + SECONDS
    with socket.socket(socket.AF_UNIX) as kubelet:
        kubelet.settimeout(SECONDS)
        kubelet.connect(str(path))
        while (left := deadline - time.monotonic()) > 0:
            kubelet.settimeout(left)
            if unsent := http.data_to_send():
                kubelet.sendall(unsent)
            if not (data := kubelet.recv(2**16)):
                raise ConnectionError("the kubelet hung up")
            yield from http.receive_data(data)
    raise TimeoutError("timed out")


def decode(reply: memoryview) -> Listing:
    """The numbers are those of the fields in the kubelet's podresources/v1/api.proto."""
    listing: Listing = {}
    for pod in _fields(reply, 1):
        name = PodName(_text(pod, 2), _text(pod, 1))
        found = (device for container in _fields(pod, 3) for device in _devices(container))
        listing[name] = listing.get(name, frozenset()).union(found)
    return listing


def _devices(container: memoryview) -> Iterator[Device]:
    name = _text(container, 1)
    for devices in _fields(container, 2):
        resource = _text(devices, 1)
        ids = (str(one, "utf-8") for one in _fields(devices, 2))
        yield from (Device(name, one) for one in ids if is_gpu(resource, one))
    for claim in _fields(container, 5):
        for claimed in _fields(claim, 4):
            if _text(claimed, 2) == DRA_DRIVER:
                yield Device(name, _text(claimed, 4), claimed=True)


def _text(message: memoryview, number: int) -> str:
    return str(next(_fields(message, number), b""), "utf-8")


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The values of one string or message field of a protobuf message."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            _, at = _varint(message, at)
        elif key & 7 == 2:
            size, start = _varint(message, at)
            if (at := start + size) > len(message):
                raise ValueError("a field is cut short")
            if key >> 3 == number:
                yield message[start:at]
        elif key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
        else:
            raise ValueError("it is not protobuf")


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (message[at + place] & 127) << 7 * place
        if message[at + place] < 128:
            return value, at + place + 1
    raise ValueError("a number is too long")
