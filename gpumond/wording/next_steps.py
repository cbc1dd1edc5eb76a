"""What to do about a finding: for an operator, and for the owner of the job.

In a sentence, {suspects} stands for "GPUs 2, 3", and {gpu} for "2,3" as a command's -i takes it.
"""

from collections.abc import Sequence

from gpumond.model import evidence as e
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from gpumond.model.text import printable
from gpumond.model.xids import explain
from gpumond.wording.evidence import names
from gpumond.wording.ranks import noteworthy, refusal_hint, remedy, who

_LINK_DOWN = (
    "Collectives over it are slow or fail. See `gpumond nvlink -s -e -i {gpu}` and Fabric "
    "Manager's log, then drain the node and reset the GPU; if the link stays down, have it "
    "reseated."
)
_RESET = "Drain the node, run `gpumond pause`, and reset the GPU with `nvidia-smi -r -i {gpu}`."
_BY_CAUSE: dict[str | None, str] = {
    "host_stall": "Look at the host side of the rank on {suspects}: data loading, logging, "
    "checkpoints and CPU binding.",
    "more_work": "Check how batches, sequence lengths or layers are divided, since there is more "
    "to do on {suspects}. Nsight Systems or the PyTorch profiler shows which kernels differ.",
    "slowed": "Check the cooling, power limit and clocks of {suspects}: "
    "`nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE -i {gpu}`. The job's own layout may be fine.",
    "link": "Check the links of {suspects} with `gpumond nvlink -s -e -i {gpu}` and the PCIe "
    "width, and compare the job's speed on other GPUs.",
    "pauses": "These look like checkpoints or evaluation on {suspects} alone. Make them rarer, "
    "write checkpoints asynchronously or in shards, and spread evaluation over all ranks.",
    "turns": "A different rank is late from step to step. Look for batches or sequences of uneven "
    "length, and for garbage collection or logging that falls on different steps.",
    "wrong_gpu": "See whether the job overrides CUDA_VISIBLE_DEVICES. ConstrainDevices=yes in "
    "cgroup.conf keeps every job to its own GPUs.",
    "no_job": "It was left by a job that has ended, or started outside Slurm. Ask its user, "
    "then end it; pam_slurm_adopt keeps logins inside their jobs. If it is the site's own, "
    "name it in --slurm.allowed-processes or --slurm.allowed-cgroups.",
    "thermal": "Check its fans, airflow or coolant, and the inlet air.",
    "power_brake": "Check the node's power supplies, and the BMC's event log.",
    "hardware_slowdown": "Check its cooling and power cables, and the BMC's event log.",
    "lowered_cap": "If that is not meant, restore the limit with `nvidia-smi -i {gpu} -pl WATTS`, "
    "and check the BMC's cap.",
    "low_clock": "See `nvidia-smi -q -d PERFORMANCE,CLOCK -i {gpu}` for locked clocks, and check "
    "its cooling.",
    "link_down": _LINK_DOWN,
    "link_missing": _LINK_DOWN,
    "all_links_down": "Collectives fail, or fall back to PCIe. See `systemctl status "
    "nvidia-fabricmanager` and its log; if it runs, drain the node and reset all its GPUs.",
    "fabric_down": "Drain the node. See `systemctl status nvidia-fabricmanager` and its log: it "
    "must run, in the driver's version. If it does, reset all GPUs or reboot.",
    "fabric_unhealthy": "Collectives may be slow or fail. See Fabric in "
    "`nvidia-smi -q -i {gpu}`, and Fabric Manager's log; if it stays, drain the node and reset "
    "all its GPUs.",
    "ecc_rate": "Results are still right, but the memory is failing. Reset the GPU when it is next "
    "free, so that bad rows are remapped; if the errors return, tell the vendor.",
    "pcie_link": "Copies to and from the host are slow. Compare LnkSta with LnkCap in "
    "`{lspci}`. Reboot when the node is next free; if the link stays so, have the card or its "
    "riser reseated.",
    "link_errors": "Retries slow every collective. Watch `gpumond nvlink -e -i {gpu}`; if the "
    "counts keep rising after a reset, have the link inspected.",
    "reset_needed": _RESET,
    "lost": "Look for XID 79 in the kernel log. Drain and reboot the node.",
    "unanswering": "Look for XIDs in the kernel log. If it does not come back, drain and reboot.",
    "stuck_gauge": "This is the gauge, not a job: it can stick when a process is killed in "
    "mid-kernel. The next CUDA context usually clears it; otherwise reset the GPU.",
    "impossible_value": "They are left out of every finding. Compare with "
    "`nvidia-smi -q -i {gpu}`; a reset or a newer driver may cure it.",
}
_BY_READING = {
    "ecc_uncorrected_errors_total": "Distrust the job that met them. Reset the GPU when it is "
    "next free.",
    "row_remap_failed": "Drain the node and ask the vendor for a replacement.",
    "row_remap_pending": "Reset the GPU when it is next free.",
    "page_retirement_pending": "Reboot the node when it is next free.",
    "recovery_action": _RESET,
}
_BY_RECOVERY: dict[float, str] = {
    2: "Drain and reboot the node.",
    5: "The GPU needs no reset, but jobs that share memory across nodes may fail. See "
    "`nvidia-imex-ctl -N`, and restart nvidia-imex on the domain's nodes when they are free.",
    6: "Drain the node, run `gpumond pause`, and reset the GPU's PCIe bus; a reboot does that too.",
    7: "Drain the node, and reboot the whole system: the host, if this is a virtual machine.",
}
_TELL = "Tell the cluster's operators about {suspects}."
_RESUBMIT = (
    "This is a fault of the hardware, and not of your program. Resubmit the job from its last "
    f"good checkpoint. {_TELL}"
)
# By kind. A job's owner can neither drain a node nor reset a GPU.
_FOR_OWNER = {
    "gpu_fault": f"The GPU reported an error. If the job failed, resubmit it. {_TELL}",
    "nvlink_degraded": "This is the hardware, and not your program. If the job is slow or failed, "
    f"resubmit it on another node. {_TELL}",
    "sensor_fault": f"This is the GPU's sensor, and does not harm the job. {_TELL}",
}
_CHECKPOINT = "A checkpoint that takes this long looks the same, so see whether files are growing."
_RERUN = "If it happens again, NCCL_DEBUG=INFO gives NCCL's debug log."
_SPLIT = (
    "The ranks are in different collectives, and neither group is the larger. Look for a branch "
    "on the rank or the data before those lines."
)
_LOADED = (
    "A process is loaded and runs nothing. See whether it has finished, waits for input or is "
    "stuck on the host, and end it if it is done."
)
_UNUSED = (
    "Ask for fewer GPUs, or check that the launcher starts a process on each "
    "(--nproc-per-node, CUDA_VISIBLE_DEVICES). Do long CPU stages in a job of their own."
)


def next_step(finding: Finding) -> str:
    suspects = finding.suspects or finding.gpus
    match evidence := finding.evidence:
        case e.Standstill():
            return _with_why(finding, _remedies(finding) or _hang(finding))
        case e.Imbalance() if finding.cause == "host_stall":
            general = _about(suspects, _BY_CAUSE[finding.cause])
            return _with_why(finding, _remedies(finding) or general)
        case e.SharedWait():
            return _with_why(finding, _remedies(finding) or _shared_wait(finding))
        case e.Unused() if evidence.memory_bytes:
            return _with_why(finding, _remedies(finding) or _LOADED)
        case e.Unused():
            return _UNUSED
        case e.Recalled():
            return evidence.advice
        case e.XidCount():
            return xid_step(evidence.code, suspects)
        case e.FaultReading("recovery_action", action) if action in _BY_RECOVERY:
            return _BY_RECOVERY[action]
        case e.FaultReading():
            return _about(suspects, _BY_READING[evidence.name])
    return _about(suspects, _BY_CAUSE[finding.cause])


def owner_step(finding: Finding) -> str:
    """The next step for the user whose job it is."""
    if finding.kind not in _FOR_OWNER:
        return next_step(finding)
    fatal = finding.kind == "gpu_fault" and finding.severity == "critical"
    advice = _RESUBMIT if fatal or finding.cause == "ecc" else _FOR_OWNER[finding.kind]
    return _about(finding.suspects or finding.gpus, advice)


def xid_step(code: int, gpus: Sequence[Card]) -> str:
    return _about(gpus, explain(code).action)


def by_cause(cause: str | None, suspects: Sequence[Card]) -> str | None:
    """For a finding of which only the cause is known."""
    return _about(suspects, _BY_CAUSE[cause]) if cause in _BY_CAUSE else None


def _about(gpus: Sequence[Card], advice: str) -> str:
    indexes = ",".join(map(str, sorted({card.index for card in gpus})))
    address = gpus[0].pci_bus_id if len(gpus) == 1 else None
    lspci = f"lspci -vv -s {printable(address)}" if address else "lspci -vv"
    return advice.format(suspects=names(gpus), gpu=indexes, lspci=lspci)


def _remedies(finding: Finding) -> str:
    told = noteworthy(finding.processes)
    return " ".join(dict.fromkeys(filter(None, (remedy(one, _is_over(finding)) for one in told))))


def _shared_wait(finding: Finding) -> str:
    if finding.cause:
        return _BY_CAUSE[finding.cause]
    causes = "the network is slow, the collectives are large, or the ranks take turns to be late"
    job = printable(finding.job_id or "JOB")
    if finding.launcher:  # without a scheduler, nothing ties it to other nodes
        return f"A rank on another node is late, or else {causes}."
    return f"`gpumond job {job}` shows whether a GPU on another node is late. If none is, {causes}."


def _hang(finding: Finding) -> str:
    late = [one for one in finding.processes if one.suspect]
    if (
        not late
        and len(
            {one.place.callee for one in finding.processes if one.place and one.place.collective}
        )
        > 1
    ):
        return _SPLIT
    lead = "No GPU here stands out: it may be another node's."
    if late or finding.suspects:
        lead = f"Look at {who(late) if late else f'the rank on {names(finding.suspects)}'} first."
    return f"{lead} {_RERUN}" if _is_over(finding) else f"{lead} {_CHECKPOINT} {_RERUN}"


def _is_over(finding: Finding) -> bool:
    processes = finding.processes
    return finding.end is not None or (bool(processes) and all(one.exited for one in processes))


def _with_why(finding: Finding, advice: str) -> str:
    """Adds the way to the line of code, unless the line is known or there is none."""
    told = noteworthy(finding.processes) or finding.processes
    if told and all(one.place or one.cause in ("gone", "stopped") for one in told):
        return advice
    if _is_over(finding):
        return f"{advice} Under `gpumond profile`, the next run records each rank's line of code."
    if refusal := next((one.refusal for one in told if one.refusal), None):
        return f"{advice} {refusal_hint(refusal)}"
    job = f"--pid {finding.launcher}" if finding.launcher else printable(finding.job_id or "")
    command = f"gpumond why {job}".strip()
    if any(one.restricted for one in told):
        lacking = "the cause and " * any(one.cause is None for one in told)
        return (
            f"{advice} This is all that another user may read: run by the job's owner, "
            f"`{command}` adds {lacking}the line of code."
        )
    return f"{advice} Run by the job's owner, `{command}` shows each rank's line of code."
