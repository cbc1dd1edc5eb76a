"""Lets `gpumond profile` read this process's stacks under Yama, and trace its kernels.

It runs in the profiled program's own Python, which may be of any version and has no gpumond.
"""

# ruff: noqa: PTH120, PTH123 - pathlib would slow every start
import os
import sys

PR_SET_PTRACER = 0x59616D61

try:
    pid, started = os.environ["GPUMOND_PTRACER"].split(":")
    with open("/proc/" + pid + "/stat", "rb") as stat:
        # On another node or in a container, that pid is some other process.
        ours = stat.read().rpartition(b")")[2].split()[19] == started.encode()
    if ours:
        import ctypes
        import functools

        arguments = map(ctypes.c_ulong, (int(pid), 0, 0, 0))
        allow = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PTRACER, *arguments)
        allow()
        os.register_at_fork(after_in_child=allow)  # a child does not inherit it
except Exception:
    pass  # the program matters more, and `profile` says that stacks are refused

try:
    if "GPUMOND_TRACE" in os.environ:
        __import__("_gpumond_trace")
except Exception:
    pass  # `profile` says that there is no trace

# Leave the path as it would have been, and run the sitecustomize that this one hid.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules["sitecustomize"]
__import__("sitecustomize")  # if there is none, `site` expects the ImportError
