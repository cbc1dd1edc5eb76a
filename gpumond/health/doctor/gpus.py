"""What `doctor` finds of the daemon, the driver, the GPUs and the permissions."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.daemon.client import Json
from gpumond.health.doctor.note import Note
from gpumond.health.node_status import Look
from gpumond.host.procfs import entries, read
from gpumond.model.readings import READINGS, Gpm
from gpumond.wording.text import gpu_names

# Those that the findings on waiting GPUs rest on.
NEEDED = "utilization_ratio", "power_watts", "power_limit_watts", "memory_activity_ratio"
# These are worked out between two reads, so a single look has none.
SAMPLED = {name for name, row in READINGS.items() if isinstance(row.queries[0], Gpm)}
MAKE_NODES = "Start nvidia-persistenced before gpumond, or run nvidia-smi as root once a boot."
DRIVER_FIXES = {
    "mismatch": "Reload the kernel module, or reboot, to finish the driver's upgrade.",
    "answer": "Look for XIDs in the kernel log; a driver that stays hung needs a reboot.",
    "permission": "Let this user open /dev/nvidiactl and /dev/nvidiaN.",
    "": "Install and load the NVIDIA driver; in a container, pass the GPUs and libnvidia-ml.so.1 "
    "in. To try gpumond without a GPU: gpumond run --demo",
}


def examine_gpus(seen: Look, procfs: str, dev: Path) -> Iterator[Note]:
    yield _daemon(seen)
    status = seen.status
    if status and (failing := status["failing_checks"]):
        fix = "Please report it as a bug, with the daemon's log line `check failed`."
        yield Note("FAIL", "detector", f"these checks raise an error: {', '.join(failing)}", fix)
    if status and status["paused_until"] is None:
        yield _driver(status)
    if status and status["nvml"]["up"]:
        yield from _faults(status["gpus"])
        if gpus := [gpu for gpu in status["gpus"] if gpu["up"]]:
            yield from _readings(gpus, seen)
            yield _nvlink(gpus)
    yield from _device_nodes(procfs, dev)
    yield _processes(status["gpus"] if status else [], procfs)


def _daemon(seen: Look) -> Note:
    if not seen.status:
        return Note("FAIL", "daemon", "it is there, but does not answer", "Restart it.")
    if seen.through == "driver":
        fix = "Start `gpumond run`, or name its --state-dir."
        return Note("limit", "daemon", "none answers, so the driver was read directly", fix)
    if seen.status["paused_until"] is not None:
        return Note("limit", "daemon", "paused, so there are no readings", "gpumond resume")
    if seen.status["source"] == "demo":
        return Note("limit", "daemon", "its GPUs are simulated", "Run it without --demo.")
    return Note("ok", "daemon", f"gpumond {seen.status['version']} answers")


def _driver(status: Json) -> Note:
    if not status["nvml"]["up"]:
        problem = status["nvml"]["problem"] or "the driver has not answered"
        fix = next(fix for word, fix in DRIVER_FIXES.items() if word in problem.lower())
        return Note("FAIL", "driver", problem, fix)
    models = Counter(gpu["model"] or "unnamed GPU" for gpu in status["gpus"])
    if not models:
        fix = "Look in `lspci` and the kernel log. A job or a container sees only its own GPUs."
        return Note("FAIL", "driver", "it answers, but shows no GPU", fix)
    listed = ", ".join(f"{count} x {model}" for model, count in models.items())
    return Note("ok", "driver", f"{status['nvml']['driver_version'] or 'answers'}, with {listed}")


def _faults(gpus: Sequence[Json]) -> Iterator[Note]:
    if denied := [gpu["index"] for gpu in gpus if gpu["fault"] == "denied"]:
        fix = "Let this user open their /dev/nvidiaN, and run gpumond outside any device cgroup."
        yield Note("FAIL", "permissions", f"{gpu_names(denied)} may not be opened", fix)
    if sick := [gpu["index"] for gpu in gpus if not gpu["up"] and gpu["fault"] != "denied"]:
        fix = "See `gpumond check` and the kernel log."
        yield Note("FAIL", "readings", f"none from {gpu_names(sick)}", fix)


def _readings(gpus: Sequence[Json], seen: Look) -> Iterator[Note]:
    if lacking := [gpu for gpu in gpus if not gpu["readings"].keys() >= set(NEEDED)]:
        names = ", ".join(n for n in NEEDED if any(n not in gpu["readings"] for gpu in lacking))
        text = f"no {names} from {gpu_names(g['index'] for g in lacking)}, so waiting may be missed"
        mig = any(gpu["mig"] for gpu in lacking)
        fix = "None: MIG hides them." if mig else "A newer driver may have them."
        yield Note("limit", "readings", text, fix)
    asked = [name for name in READINGS if seen.through == "daemon" or name not in SAMPLED]
    absent = [name for name in asked if not any(name in gpu["readings"] for gpu in gpus)]
    rest = f"; these GPUs do not give {', '.join(absent)}" if absent else ""
    yield Note("ok", "readings", f"{len(asked) - len(absent)} of {len(asked)}{rest}")


def _nvlink(gpus: Sequence[Json]) -> Note:
    states = {gpu["index"]: [link["state"] for link in gpu["links"]] for gpu in gpus}
    up = sum(state in ("up", "asleep") for links in states.values() for state in links)
    if not up:
        return Note("ok", "NVLink", "no active links, as is usual for PCIe cards")
    text = f"{up} of {sum(map(len, states.values()))} links are up"
    if down := [index for index, links in states.items() if "down" in links]:
        fix = "See `gpumond nvlink -s`. On NVSwitch boards, check that nvidia-fabricmanager runs."
        return Note("limit", "NVLink", f"{text}; some are down on {gpu_names(down)}", fix)
    return Note("ok", "NVLink", text)


def _device_nodes(procfs: str, dev: Path) -> Iterator[Note]:
    """Under NoNewPrivileges, NVML cannot make those that are missing."""
    cards = entries(f"{procfs}/driver/nvidia/gpus") or []
    details = "".join(read(f"{card.path}/information") or "" for card in cards)
    minors = sorted(re.findall(r"Device Minor:\s*([0-9]+)", details), key=int)
    nodes = [dev / f"nvidia{name}" for name in ("ctl", *minors)]
    if missing := [str(node) for node in nodes if not node.exists()]:
        text = f"missing: {', '.join(missing)}; the hardened service cannot create device nodes"
        yield Note("limit", "device nodes", text, MAKE_NODES)
    elif shut := [str(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        fix = "Add gpumond's user to their group."
        yield Note("limit", "device nodes", f"this user may not open {', '.join(shut)}", fix)
    else:
        yield Note("ok", "device nodes", f"{len(nodes)} in {dev}, open to this user")


def _processes(gpus: Sequence[Json], procfs: str) -> Note:
    mounts = [line.split() for line in (read(f"{procfs}/self/mounts", 2**22) or "").splitlines()]
    options = next((m[3] for m in reversed(mounts) if m[1:3] == [procfs, "proc"] and m[3:]), "")
    if hidden := re.search(r"hidepid=(?!0|off)\w+", options):
        group = re.search(r"gid=([0-9]+)", options)
        if not (group and int(group[1]) in (os.getegid(), *os.getgroups())):
            text = f"{procfs} has {hidden[0]}: only root can tell whose the GPUs' processes are"
            fix = "Mount it with gid=GROUP, and put gpumond's user in that group."
            return Note("limit", "permissions", text, fix)
    processes = [process for gpu in gpus for process in gpu["processes"] or ()]
    if processes and not any(process["name"] for process in processes):
        fix = "Run gpumond in the host's PID namespace, with no ProtectProc."
        return Note("limit", "permissions", f"the GPUs' processes are not in {procfs}", fix)
    return Note("ok", "permissions", f"no hidepid keeps other users' processes in {procfs} from us")
