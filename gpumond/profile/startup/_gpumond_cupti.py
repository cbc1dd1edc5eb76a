"""Collects CUPTI's activity records in the traced program, which has no gpumond."""

# ruff: noqa: PTH120, PTH123, PTH207 - pathlib would slow every start
from __future__ import annotations

import ctypes
import glob
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

COPY, FILL, DRIVER, RUNTIME, KERNEL, PEER_COPY = KINDS = 1, 2, 4, 5, 10, 22
SLOT, SLOTS = 2**18, 96  # 24 MiB: some 70,000 launches
_NAME = 104  # where a kernel's record points to its name, from CUpti_ActivityKernel4 on
_MAJORS = 11, 12, 13  # CUDA versions whose records begin alike
# Calls that do no work, of which there are many for each launch.
_CHATTER = {
    "Runtime": (10, 11, 16, 17),  # cudaGetLastError, cudaPeekAtLastError, cuda[GS]etDevice
    # cuCtxGetCurrent, cuDevicePrimaryCtxGetState, cuGetProcAddress_v2, cuKernelGetName
    "Driver": (304, 392, 677, 719),
}
_FORCED, _COMPUTE_MAJOR = 1, 75

# CUPTI calls back from within CUDA calls, with its locks held. A callback in Python would wait
# there for the GIL, whose holder may be in a CUDA call too. So the two are x86-64 machine code.
# They share the address of `pool`: the next free slot, and the end. A slot begins with the number
# of bytes that CUPTI has filled.
_REQUEST = (  # (uint8_t **buffer, size_t *size, size_t *max_records)
    "f30f1efa"  # endbr64
    "48b9{pool}"  # mov rcx, pool
    "b8{slot}"  # mov eax, SLOT
    "48c702 00000000"  # mov qword [rdx], 0
    "488d50f8"  # lea rdx, [rax - 8]
    "f0480fc101"  # lock xadd [rcx], rax
    "4883c008"  # add rax, 8
    "483b4108"  # cmp rax, [rcx + 8]
    "7204"  # jb give
    "31c0 31d2"  # xor eax, eax; xor edx, edx: with no buffer, CUPTI drops records
    "488907 488916 c3"  # give: mov [rdi], rax; mov [rsi], rdx; ret
)
_COMPLETE = (  # (context, stream, uint8_t *buffer, size_t size, size_t filled)
    "f30f1efa"  # endbr64
    "4885d2 7404"  # test rdx, rdx; jz done
    "4c8942f8"  # mov [rdx - 8], r8
    "c3"  # done: ret
)
# For Python's main thread to run between two bytecodes. torch.compile would trace one in Python.
_DISABLE = (  # (uint64_t *kind), which it clears; 0 if the request was withdrawn
    "f30f1efa"  # endbr64
    "31c0 488707"  # xor eax, eax; xchg [rdi], rax
    "89c7 85c0 740e"  # mov edi, eax; test eax, eax; jz done
    "50 48b8{disable}"  # push rax; mov rax, cuptiActivityDisable
    "ffd0 58"  # call rax; pop rax
    "31c0 c3"  # done: xor eax, eax; ret
)


def started_driver() -> ctypes.CDLL | None:
    """The CUDA driver, once the program itself has loaded and initialized it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    return None if driver.cuDeviceGetCount(byref(c_int())) else driver


def _load() -> ctypes.CDLL:
    """The copy that is loaded already, or else the one that goes with the program's CUDA."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = sorted({line[line.find("/") :].rstrip("\n") for line in maps if "/libcu" in line})
    paths = [path for path in loaded if "/libcupti" in path]
    folders = [os.path.dirname(path) for path in loaded if "/libcudart" in path]
    folders += [f"{glob.escape(folder)}/nvidia/*/lib" for folder in sys.path]
    for root in os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda":
        folders += [f"{root}/lib64", f"{root}/extras/CUPTI/lib64"] if root else []
    cupy = sys.modules.get("cupy")
    majors = [cupy.cuda.runtime.runtimeGetVersion() // 1000] if cupy and not paths else _MAJORS
    for name in [f"libcupti.so.{major}" for major in reversed(majors)]:
        for folder in [*folders, f"{sys.prefix}/lib"]:
            paths += glob.glob(f"{folder}/{name}*")
        paths.append(name)
    for path in paths:
        try:
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise OSError("libcupti was not found; install nvidia-cuda-cupti for the program's CUDA")


def _memory(length: int) -> int:
    """Never freed, since CUPTI may call back while Python shuts down."""
    allocate = ctypes.CDLL(None).mmap
    allocate.restype = ctypes.c_ssize_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = allocate(None, c_size_t(length), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, None)
    if address == -1:
        raise MemoryError("no memory for the trace")
    return int(address)


def _function(code: str) -> c_void_p:
    instructions, address = bytes.fromhex(code), c_void_p(_memory(mmap.PAGESIZE))
    ctypes.memmove(address, instructions, len(instructions))
    if ctypes.CDLL(None).mprotect(address, len(instructions), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError("this system forbids the executable memory that tracing needs")
    return address


class Cupti:
    def __init__(self, driver: ctypes.CDLL) -> None:
        if os.uname().machine != "x86_64":
            raise OSError("tracing needs an x86-64 processor")
        self._library, self._driver = _load(), driver
        self._first = _memory(SLOT * SLOTS)
        self._pool = (c_uint64 * 2).from_address(_memory(16))
        self._pool[:] = [self._first, self._first + SLOT * SLOTS]
        self._sizes: dict[int, int] = {}  # of records, by kind
        pool, slot = struct.pack("Q", ctypes.addressof(self._pool)), struct.pack("I", SLOT)
        request = _function(_REQUEST.format(pool=pool.hex(), slot=slot.hex()))
        disable = bytes(ctypes.cast(self._library.cuptiActivityDisable, c_void_p))
        self._disable = _function(_DISABLE.format(disable=disable.hex()))
        self._to_disable = (c_uint64 * 2).from_address(_memory(16))
        self._call("ActivityRegisterCallbacks", request, _function(_COMPLETE))

    @property
    def nearly_full(self) -> bool:
        return bool(self._pool[0] - self._first > SLOT * SLOTS * 0.85)

    def start(self) -> None:
        for slot in self._slots():
            c_uint64.from_address(slot).value = 0
        self._pool[0] = self._first
        for kind in KINDS:
            self._call("ActivityEnable", kind)
        for api, calls in _CHATTER.items():
            if enable := getattr(self._library, f"cuptiActivityEnable{api}Api", None):
                for call in calls:
                    enable(call, 0)

    def stop(self, wait: Callable[[], bool]) -> None:
        """`wait` sleeps for a moment, and says whether the main thread may have longer.

        If CUPTI misses the end of a call, it gives that call's correlation id to all the thread's
        later ones, also for the program's own profiler. So the main thread ends the tracing of
        calls itself, when it is in none.
        """
        for kind in COPY, FILL, KERNEL, PEER_COPY:
            self._library.cuptiActivityDisable(kind)
        self._to_disable[:] = [DRIVER, RUNTIME]
        for offset in 0, 8:
            ctypes.pythonapi.Py_AddPendingCall(self._disable, byref(self._to_disable, offset))
        while any(self._to_disable) and wait():
            pass
        left, self._to_disable[:] = list(self._to_disable), [0, 0]
        for kind in filter(None, left):
            self._library.cuptiActivityDisable(kind)

    def take(self) -> tuple[dict[str, Any], bytes, dict[str, int]]:
        """What it takes to read the records, the records, and the launches of each kernel.

        It does not wait for the GPU, which could hang or break a graph's capture.
        """
        self._call("ActivityFlushAll", _FORCED)
        launches: dict[int, int] = {}
        calls: set[tuple[int, int]] = set()
        parts = [self._scan(slot, launches, calls) for slot in self._slots()]
        names = {at: ctypes.string_at(at).decode(errors="replace") for at in launches if at}
        now, major, dropped = c_uint64(), c_int(), c_size_t()
        self._call("GetTimestamp", byref(now))
        facts = {"clock": time.time_ns() - now.value, "sizes": self._sizes, "kernels": names}
        self._driver.cuDeviceGetAttribute(byref(major), _COMPUTE_MAJOR, 0)
        self._library.cuptiActivityGetNumDroppedRecords(None, 0, byref(dropped))
        facts["calls"] = {f"{kind} {call}": self._call_name(kind, call) for kind, call in calls}
        facts.update(major=major.value or None, dropped=dropped.value)
        return facts, b"".join(parts), {name: launches[at] for at, name in names.items()}

    def _slots(self) -> range:
        return range(self._first, min(self._pool), SLOT)

    def _scan(self, slot: int, launches: dict[int, int], calls: set[tuple[int, int]]) -> bytes:
        """Only what cannot be looked up from outside, as this holds the GIL."""
        data = ctypes.string_at(slot + 8, c_uint64.from_address(slot).value)
        words, at = memoryview(data).cast("Q"), 0
        while at < len(words) and (kind := words[at] & 0xFFFFFFFF):
            if kind == KERNEL:
                name = words[at + _NAME // 8]
                launches[name] = launches.get(name, 0) + 1
            elif kind in (DRIVER, RUNTIME):
                calls.add((kind, words[at] >> 32))
            at += (self._sizes.get(kind) or self._measure(kind, slot + 8, at * 8, len(data))) // 8
        return data[: at * 8]

    def _measure(self, kind: int, buffer: int, offset: int, filled: int) -> int:
        """Records grow with each release of CUPTI, which tells where the next one is."""
        record = c_void_p(buffer + offset)
        last = self._library.cuptiActivityGetNextRecord(
            c_void_p(buffer), c_size_t(filled), byref(record)
        )
        self._sizes[kind] = (filled if last else (record.value or 0) - buffer) - offset
        if self._sizes[kind] < 8:
            raise OSError("CUPTI's records are of an unknown layout")
        return self._sizes[kind]

    def _call_name(self, kind: int, call: int) -> str:
        name = c_char_p()
        self._library.cuptiGetCallbackName(1 if kind == DRIVER else 2, call, byref(name))
        return (name.value or b"unknown").decode()

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cupti{function}")(*arguments):
            reason = c_char_p()
            self._library.cuptiGetResultString(status, byref(reason))
            raise OSError(f"cupti{function} failed with {(reason.value or b'').decode() or status}")
