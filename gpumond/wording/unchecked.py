"""What could not be judged, and how to change that, in one sentence each."""

from gpumond.model.finding import Reason, Unchecked
from gpumond.model.text import printable, span
from gpumond.wording.hardware import names

IMPOSSIBLE_VALUES = (
    "Prometheus has values that cannot be true, such as NaN or +Inf. They were left out, with the "
    "means and peaks that they spoil."
)
_SENTENCES: dict[Reason, str] = {
    "no_daemon": "No daemon runs, and one look cannot show waiting, hangs, idle allocations or "
    "XIDs: start `gpumond run`, or run the program under `gpumond profile`.",
    "job_unknown": "The daemon knows of no GPU of this job yet, and one look cannot show waiting, "
    "hangs, idle allocations or XIDs: ask again in a minute, and if this stays, run "
    "`gpumond doctor`.",
    "loop_stuck": "Nothing is judged while gpumond's poll loop is stuck: restart the daemon, and "
    "report this as a bug with its log.",
    "paused": "Nothing is judged while gpumond is paused: `gpumond resume` ends that.",
    "no_driver": "Nothing is judged while the driver gives no readings: `gpumond doctor` says why.",
    "unread": "{gpus} cannot be judged without readings: `gpumond check` says why there are none.",
    "training": "The NVLinks or the fabric of {gpus} are not up, and may still be training after a "
    "boot or a reset: ask again in a few minutes.",
    "held_memory": "Memory that no process holds cannot be found on {gpus}, as in a PID namespace, "
    "under hidepid or MIG, or beside a Grace CPU: look with `nvidia-smi` as root on the host.",
    "gaps": "Nothing is known of {gpus} for {time}, in which there were no readings: look for a "
    "fault of the GPU, or for a logger that was stopped.",
    "few_readings": "There are too few readings of {gpus} to tell work from waiting: watch for "
    "longer, or read more often.",
    "no_utilization": "{gpus} gave no utilization, as under MIG, so work cannot be told from "
    "waiting: use a whole GPU to find out.",
    "no_power": "{gpus} gave no power, so work cannot be told from waiting: log power.draw too "
    "(-P in gpustat, field 155 in DCGM).",
    "shared": "Jobs share {gpus}, so the readings show no one job's waiting or hang: use a whole "
    "GPU to find out.",
    "spinning": "{gpus} only spun for {time}, which a checkpoint and a hang both do: it is a hang "
    "once it outlasts --detect.hang-after, and `gpumond why` shows where the ranks are.",
    "sparse_spin": "{gpus} only spun in each reading for {time}, but the readings are so far apart "
    "that all may have fallen into checkpoints: read more often, or run `gpumond why`.",
    "unsteady_spin": "{gpus} read busy on little power for {time}, but that power varies more than "
    "a hung card's, as in very light work: memory activity (utilization.memory) or `gpumond why` "
    "settles it.",
    "spin_or_work": "{gpus} read busy on little power, which may be a hang or very light work: "
    "`gpumond why` settles it; if they are missing, memory activity (utilization.memory), the "
    "power limit (--power-limit) and the daemon's readings of traffic help to tell.",
    "light_work": "The work on {gpus} is too light to be told from waiting, so that time only "
    "counts as busy: `gpumond profile --trace` shows the kernels.",
    "unsplit": "The readings of {gpus} do not tell work from waiting, so that time only counts as "
    "busy: `gpumond profile` measures most work, and with --trace it shows the kernels.",
    "partly_measured": "Waits under about 50 ms may not show on {gpus}, since that takes power "
    "samples, SM activity and kernels that fill the card: `gpumond profile --trace` shows them.",
    "no_suspect": "{gpus} waited, and no GPU here is proven to be the cause: it may be on another "
    "node, or the ranks take turns; `gpumond job` compares nodes, and `gpumond why` ranks.",
    "stall_or_cap": "{gpus} read far busier than a peer on the same power, which may be a stall or "
    "pipeline stages at their power cap: --power-limit tells them apart.",
    "xids_unwatched": "XIDs of {gpus} are not watched, since the driver refuses to report them: "
    "gpumond keeps asking; meanwhile look for Xid in the kernel log.",
    "no_xid_events": "XIDs of {gpus} are not watched, since the card or its driver has no events: "
    "look for Xid in the kernel log.",
    "xid_gap": "XIDs of {gpus} were not watched for up to {time} a short while ago: look for Xid "
    "in the kernel log.",
    "state_lost": "The state file could not be read, so earlier XIDs and lost GPUs are not known: "
    "look for Xid in the kernel log and count the GPUs, then run `gpumond clear -i` on any GPU.",
    "ports_training": "Some InfiniBand or RoCE ports are not up at their speed, and may still be "
    "starting after the boot: ask again in a few minutes.",
    "port_counters": "Network faults may be missed, since some counters cannot be read or are "
    "stuck at their maximum ({detail}): `perfquery -R` resets a full one.",
    "kubelet": "The kubelet does not say which pods hold the GPUs ({detail}), so workloads may be "
    "missing or out of date: see whether it runs, and that kubernetes.socket is its socket.",
    "api_server": "The API server does not say which workload a pod is part of ({detail}), so a "
    "new workload's pods are not compared: see that gpumond may list and watch pods.",
    "check_failed": "A check failed, so its findings are missing ({detail}): please report this "
    "as a bug in gpumond.",
}


def sentence(unchecked: Unchecked) -> str:
    reason, gpus, seconds, detail = unchecked
    return _SENTENCES[reason].format(gpus=names(gpus), time=span(seconds), detail=printable(detail))
