"""`doctor` on the daemon, the driver, the GPUs, the permissions and the scheduler."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.daemon.config import Config
from gpumond.export.status_schema import LiveGpuJson, StatusJson
from gpumond.health.node_status import NodeStatus
from gpumond.host.driver import device_minors
from gpumond.host.procfs import Procfs
from gpumond.jobs.scheduler import local_scheduler
from gpumond.model.boards import is_sxm
from gpumond.model.checkup import Checkup
from gpumond.model.gpu import Card, Gpu, MigInstance
from gpumond.model.job import Mismatch
from gpumond.model.text import gpu_names
from gpumond.sources.nvml.readings import READINGS, Gpm

# The readings needed to detect a waiting GPU.
NEEDED = "utilization_ratio", "power_watts", "power_limit_watts", "memory_activity_ratio"
# GPM needs two samples, so a single poll has none of these.
GPM_READINGS = {name for name, row in READINGS.items() if isinstance(row.queries[0], Gpm)}
MAKE_NODES = "Start nvidia-persistenced before gpumond, or run nvidia-smi as root once a boot."
DRIVER_FIXES = {
    "mismatch": "Reload the kernel module, or reboot, to finish the driver's upgrade.",
    "answer": "Look for XIDs in the kernel log; a driver that stays hung needs a reboot.",
    "permission": "Let this user open /dev/nvidiactl and /dev/nvidiaN.",
    "": "Install and load the NVIDIA driver; in a container, pass the GPUs and libnvidia-ml.so.1 "
    "in. To try gpumond without a GPU: gpumond run --demo",
}


def examine_gpus(node: NodeStatus, procfs: str, dev: Path) -> Iterator[Checkup]:
    yield _daemon(node)
    for text in node.unread_state:
        fix = "Run this as root, or start the daemon, which sets a damaged file aside."
        yield Checkup("limit", "state file", text, fix)
    status = node.status
    if status and (refusal := status["reload_problem"]):
        text = f"the last reload was refused, so the old settings still apply: {refusal}"
        yield Checkup("FAIL", "configuration", text, "Correct that, and reload again.")
    if status and (unsaved := status["state_problem"]):
        text = f"it cannot be written, so a restart would forget XIDs and accounts: {unsaved}"
        fix = "Make room in the state folder, or mend its mode."
        yield Checkup("FAIL", "state file", text, fix)
    if status and status.get("state_lost"):
        text = "one could not be read, so earlier XIDs and lost GPUs are not known"
        fix = "Look for Xid in the kernel log, then run `gpumond clear -i` on any GPU."
        yield Checkup("limit", "state file", text, fix)
    if status and (failing := status["failing_checks"]):
        fix = "Please report it as a bug, with the daemon's log line `check failed`."
        yield Checkup("FAIL", "detector", f"these checks raise an error: {', '.join(failing)}", fix)
    if status and status["paused_until"] is None:
        yield _driver(status)
    if status and status["nvml"]["up"]:
        yield from _faults(status["gpus"])
        if gpus := [gpu for gpu in status["gpus"] if gpu["up"]]:
            yield from _readings(gpus, node)
            yield _fabric(status) or _nvlink(gpus)
    yield from _device_nodes(procfs, dev)
    yield _processes(status["gpus"] if status else [], procfs)


def examine_jobs(node: NodeStatus, config: Config) -> Iterator[Checkup]:
    scheduler = local_scheduler(config.jobs)
    if not (status := node.status):
        return scheduler.examine([], [])
    texts = status["attribution_mismatches"]
    kinds = status.get("attribution_mismatch_kinds") or ["job"] * len(texts)
    return scheduler.examine([*map(_identity, status["gpus"])], [*map(Mismatch, texts, kinds)])


def _identity(gpu: LiveGpuJson) -> Gpu:
    instances = (MigInstance(m["gpu_instance"], m["uuid"], m["profile"]) for m in gpu["mig"])
    card = Card(gpu["index"], gpu["uuid"], gpu["model"], gpu["minor"])
    return Gpu(card, instances=tuple(instances))


def _daemon(node: NodeStatus) -> Checkup:
    if not node.status:
        fix = "Check this user's access to that folder and `ulimit -n`, or restart the daemon."
        return Checkup("FAIL", "daemon", node.problem, fix)
    if node.via == "driver":
        fix = "Start `gpumond run`, or name its --state-dir."
        return Checkup("limit", "daemon", "none answers, so the driver was read directly", fix)
    if node.status["paused_until"] is not None:
        return Checkup("limit", "daemon", "paused, so there are no readings", "gpumond resume")
    if node.status["source"] == "demo":
        return Checkup("limit", "daemon", "its GPUs are simulated", "Run it without --demo.")
    return Checkup("ok", "daemon", f"gpumond {node.status['version']} answers")


def _driver(status: StatusJson) -> Checkup:
    if not status["nvml"]["up"]:
        problem = status["nvml"]["problem"] or "the driver has not answered"
        fix = next(fix for word, fix in DRIVER_FIXES.items() if word in problem.lower())
        return Checkup("FAIL", "driver", problem, fix)
    models = Counter(gpu["model"] or "unnamed GPU" for gpu in status["gpus"])
    if not models:
        fix = "Look in `lspci` and the kernel log. A job or a container sees only its own GPUs."
        return Checkup("FAIL", "driver", "it answers, but shows no GPU", fix)
    listed = ", ".join(f"{count} x {model}" for model, count in models.items())
    version = status["nvml"]["driver_version"] or "answers"
    return Checkup("ok", "driver", f"{version}, with {listed}")


def _faults(gpus: Sequence[LiveGpuJson]) -> Iterator[Checkup]:
    if denied := [gpu["index"] for gpu in gpus if gpu["fault"] == "denied"]:
        fix = "Let this user open their /dev/nvidiaN, and run gpumond outside any device cgroup."
        yield Checkup("FAIL", "permissions", f"{gpu_names(denied)} may not be opened", fix)
    if failed := [gpu["index"] for gpu in gpus if not gpu["up"] and gpu["fault"] != "denied"]:
        fix = "See `gpumond check` and the kernel log."
        yield Checkup("FAIL", "readings", f"none from {gpu_names(failed)}", fix)


def _readings(gpus: Sequence[LiveGpuJson], node: NodeStatus) -> Iterator[Checkup]:
    if lacking := [gpu for gpu in gpus if not gpu["readings"].keys() >= set(NEEDED)]:
        names = ", ".join(n for n in NEEDED if any(n not in gpu["readings"] for gpu in lacking))
        text = f"no {names} from {gpu_names(g['index'] for g in lacking)}, so waiting may be missed"
        mig = any(gpu["mig"] for gpu in lacking)
        fix = "None: MIG hides them." if mig else "A newer driver may have them."
        yield Checkup("limit", "readings", text, fix)
    polled = [name for name in READINGS if node.via == "daemon" or name not in GPM_READINGS]
    absent = [name for name in polled if not any(name in gpu["readings"] for gpu in gpus)]
    rest = f"; these GPUs do not give {', '.join(absent)}" if absent else ""
    yield Checkup("ok", "readings", f"{len(polled) - len(absent)} of {len(polled)}{rest}")


def _fabric(status: StatusJson) -> Checkup | None:
    """What ails the whole board, which a count of links does not show."""
    for finding in status["findings"]:
        if finding["cause"] in ("fabric_down", "fabric_unhealthy", "all_links_down"):
            text, fix = finding["evidence"].rstrip("."), finding["advice"]
            critical = finding["severity"] == "critical"
            return Checkup("FAIL" if critical else "limit", "NVLink", text, fix)
    if training := [gpu["index"] for gpu in status["gpus"] if gpu["links_training"]]:
        text = f"the links of {gpu_names(training)} are not up, and may still be training"
        return Checkup("limit", "NVLink", text, "Ask again in a few minutes.")
    return None


def _nvlink(gpus: Sequence[LiveGpuJson]) -> Checkup:
    states = {gpu["index"]: [link["state"] for link in gpu["links"]] for gpu in gpus}
    up = sum(state in ("up", "asleep") for links in states.values() for state in links)
    down = [index for index, links in states.items() if "down" in links]
    unread = sum(links.count(None) for links in states.values())
    if not up and not unread:
        return _no_links(gpus)
    known = sum(map(len, states.values())) - unread
    parts = [f"{up} of {known} links are up"] if known else []
    text = "; ".join([*parts, f"{unread} links could not be read"] if unread else parts)
    if down:
        fix = "See `gpumond nvlink -s`. On NVSwitch boards, check that nvidia-fabricmanager runs."
        return Checkup("limit", "NVLink", f"{text}; some are down on {gpu_names(down)}", fix)
    if unread:
        return Checkup("limit", "NVLink", text, "Compare with `nvidia-smi nvlink -s`.")
    return Checkup("ok", "NVLink", text)


def _no_links(gpus: Sequence[LiveGpuJson]) -> Checkup:
    if not any(is_sxm(gpu["model"]) for gpu in gpus):
        return Checkup("ok", "NVLink", "no active links, as is usual for PCIe cards")
    if sum(not gpu["mig"] for gpu in gpus) < 2:
        return Checkup("ok", "NVLink", "no active links, which a lone GPU and MIG do not need")
    fix = "See `gpumond nvlink -s`. A virtual machine may have been given the GPUs alone."
    return Checkup("limit", "NVLink", "no active links, on a board that has them", fix)


def _device_nodes(procfs: str, dev: Path) -> Iterator[Checkup]:
    """Under NoNewPrivileges, NVML cannot make those that are missing."""
    nodes = [dev / f"nvidia{name}" for name in ("ctl", *device_minors(procfs))]
    if missing := [str(node) for node in nodes if not node.exists()]:
        text = f"missing: {', '.join(missing)}; the hardened service cannot create device nodes"
        yield Checkup("limit", "device nodes", text, MAKE_NODES)
    elif denied := [str(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        fix = "Add gpumond's user to their group."
        yield Checkup("limit", "device nodes", f"this user may not open {', '.join(denied)}", fix)
    else:
        yield Checkup("ok", "device nodes", f"{len(nodes)} in {dev}, open to this user")


def _processes(gpus: Sequence[LiveGpuJson], procfs: str) -> Checkup:
    options = Procfs(procfs).mount_options()
    if hidden := re.search(r"hidepid=(?!0|off)\w+", options):
        group = re.search(r"gid=([0-9]+)", options)
        if not (group and int(group[1]) in (os.getegid(), *os.getgroups())):
            text = f"{procfs} has {hidden[0]}: only root can tell whose the GPUs' processes are"
            fix = "Mount it with gid=GROUP, and put gpumond's user in that group."
            return Checkup("limit", "permissions", text, fix)
    processes = [process for gpu in gpus for process in gpu["processes"] or ()]
    if processes and not any(process["name"] for process in processes):
        fix = "Run gpumond in the host's PID namespace, with no ProtectProc."
        return Checkup("limit", "permissions", f"the GPUs' processes are not in {procfs}", fix)
    text = f"no hidepid keeps other users' processes in {procfs} from us"
    return Checkup("ok", "permissions", text)
