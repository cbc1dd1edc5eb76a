"""Every kind of finding or advice, and every cause: what it is called, and its one next step.

Where the cause is not known, the step says how to find it, and guesses at none.
In a step, {suspects} stands for "GPUs 2, 3", and {gpu} for "2,3" as a command's -i takes it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.gpu import Card
from gpumond.model.text import gpu_names, printable


class Row(NamedTuple):
    text: str
    step: str
    for_owner: str = ""  # replaces a step that only an operator can take


_TELL = "Tell the cluster's operators about {suspects}."
_MACHINE = (
    "This is the machine and not your program: tell the cluster's operators, and ask for "
    "another node meanwhile (--exclude, or a pod's node affinity)."
)
_NETWORK = (
    "This is the network and not your program: tell the cluster's operators about the port, and "
    "if the job is slow or failed, resubmit it without that node (--exclude, or a pod's node "
    "affinity)."
)
_CABLE = "Have the cable and its transceivers cleaned, reseated or replaced."
RESUBMIT = (
    "This is a fault of the hardware, and not of your program. Resubmit the job from its last "
    f"good checkpoint. {_TELL}"
)
_COMPARE = "Compare the rank on {suspects} with another in the PyTorch profiler or Nsight Systems."
_RESET = "Drain the node, run `gpumond pause`, and reset the GPU with `nvidia-smi -r -i {gpu}`."
_RESET_AND_CLEAR = "Drain the node, reset the GPU, and run `gpumond clear -i {gpu}`."
_KERNEL_LOG = "Look for the XID in the kernel log, which has the details."
_NODE_LOG = "The node's log has the details."
_LINK_DOWN = (
    "Collectives over it are slow or fail. See `gpumond nvlink -s -e -i {gpu}` and Fabric "
    "Manager's log, then drain the node and reset the GPU; if the link stays down, have it "
    "reseated."
)
_MORE_CORES = (
    "See what else runs on its cores, and ask for a core for each rank and each loader worker "
    "(--cpus-per-task, or a pod's CPU request and limit)."
)
_FASTER_LOADER = (
    "Give the data loader more workers and the job more CPUs (num_workers; --cpus-per-task, or a "
    "pod's CPU limit), keep the workers alive between epochs, read from a local disk, or decode on "
    "the GPU."
)
_SAME_CALLS = (
    "Every rank must make the same calls in the same order, with tensors of one size and type. "
    "Look for a branch on the rank or the data; TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call."
)
_FAILED_GPU = (
    "The suspects' GPUs may have failed: look for a CUDA error in their logs, for an Xid in their "
    "nodes' kernel logs, and for a kernel that never ends."
)
_SEND_LESS = (
    "Send less: keep data on the GPU, or send it small (uint8, cropped) and convert it there."
)
_OVERLAP = "Copy with non_blocking=True on a stream of its own, so that copies overlap kernels."
_PRECISION = (
    "If the work is matrix products or convolutions, run it in {}, and keep dimensions multiples "
    "of 8. Other arithmetic cannot use them."
)

# The text follows the names of the GPUs.
FINDINGS = {
    "power_util_mismatch": Row("held the rest up", _COMPARE),
    "straggler": Row("held the rest up", _COMPARE),
    "waiting": Row(
        "waited", "A run under `gpumond profile --trace` shows which collectives take the time."
    ),
    "hang": Row(
        "did no work in a hang",
        "If it happens again, NCCL_DEBUG=INFO gives NCCL's debug log. `gpumond profile --on-hang`, "
        "or a short timeout in init_process_group, ends the next hang sooner.",
    ),
    "idle_allocation": Row(
        "stood allocated and unused",
        "Ask for fewer GPUs, or check that the launcher starts a process on each "
        "(--nproc-per-node, CUDA_VISIBLE_DEVICES). Do long CPU stages in a job of their own.",
    ),
    "stray_process": Row("had a process of no job that holds it", _NODE_LOG),
    "throttled": Row("had the clock held down", _NODE_LOG),
    "nvlink_degraded": Row(
        "had a degraded link",
        _NODE_LOG,
        "This is the hardware, and not your program. If the job is slow or failed, resubmit it on "
        f"another node. {_TELL}",
    ),
    "gpu_fault": Row(
        "had a fault",
        _NODE_LOG,
        f"The GPU reported an error. If the job failed, resubmit it. {_TELL}",
    ),
    "sensor_fault": Row(
        "gave readings that cannot be true",
        _NODE_LOG,
        f"This is the GPU's sensor, and does not harm the job. {_TELL}",
    ),
    "network_fault": Row("had a faulty network port", _NODE_LOG, _NETWORK),
}

# The text is the title. Advice that stands for a finding has that finding's step.
ADVICE = {
    "hang": Row("The job hung", FINDINGS["hang"].step),
    "slow_rank": Row("One rank holds the rest up", _COMPARE),
    "outside_wait": Row("The GPUs wait", FINDINGS["waiting"].step),
    "fewer_gpus": Row("Ask for fewer GPUs", FINDINGS["idle_allocation"].step),
    "slow_hardware": Row("This is the machine, so tell the operators", _MACHINE),
    "host_bound": Row(
        "The GPUs are often idle",
        "GPU readings do not show why: the program may be busy elsewhere, or a server may wait for "
        "requests. With stacks, `gpumond profile` names the cause and the line. A trace "
        "(`gpumond profile --trace`) or line_profiler also shows what runs between kernels.",
    ),
    "input_pipeline": Row("The input pipeline starves the GPUs", _FASTER_LOADER),
    "communication": Row(
        "Communication holds the job up",
        "Overlap it with compute (DDP's buckets, FSDP's prefetch, async_op=True), or send less: "
        "accumulate gradients under no_sync(), reduce in 16 bits, or give each GPU a larger batch. "
        "Check with NCCL_DEBUG=INFO that NCCL uses NVLink and InfiniBand, and not sockets.",
    ),
    "host_copies": Row(
        "Host-to-device copies dominate",
        f"{_SEND_LESS} {_OVERLAP} If they come from pageable memory, pin it first "
        "(pin_memory=True).",
    ),
    "tensor_cores": Row(
        "Tensor cores go unused", _PRECISION.format("half precision (torch.autocast)")
    ),
    "larger_batch": Row(
        "Memory leaves room for a larger batch",
        "The kernels are too small to fill the GPU. Double the batch while it fits, and adjust "
        "the learning rate. If the batch must stay, try torch.compile or CUDA graphs, or a "
        "smaller GPU.",
    ),
    "small_kernels": Row(
        "Kernels are too small to keep the GPUs busy",
        "The host cannot launch them as fast as they finish. Fuse them with torch.compile, replay "
        "them as a CUDA graph, and keep .item() and printing out of the inner loop.",
    ),
    "long_idle": Row(
        "The GPUs stand idle for long stretches",
        "Move downloads, preprocessing and analysis into jobs with no GPU, cache what is "
        "compiled, and save checkpoints in the background.",
    ),
}

# A cause's step replaces that of its kind.
CAUSES = {
    # Why GPUs wait. The text follows "they waited for GPU 2, ".
    "host_stall": Row(
        "where the host does not keep up",
        "Look at what the rank on {suspects} does between kernels and the others do not, with "
        "line_profiler for example.",
    ),
    "more_work": Row(
        "where there is more work to do",
        "Check how batches, sequence lengths or layers are divided, since there is more to do on "
        "{suspects}. Nsight Systems or the PyTorch profiler shows which kernels differ.",
    ),
    "slowed": Row(
        "where heat or a power cap holds the clock down",
        "Check the cooling, power limit and clocks of {suspects}: `nvidia-smi -q -d "
        "PERFORMANCE,POWER,TEMPERATURE -i {gpu}`. The job's own layout may be fine.",
        _MACHINE,
    ),
    "link": Row(
        "where an NVLink is degraded",
        "Check the links of {suspects} with `gpumond nvlink -s -e -i {gpu}` and the PCIe width, "
        "and compare the job's speed on other GPUs.",
        _MACHINE,
    ),
    "pauses": Row(
        "in pauses that look like checkpoints or evaluation",
        "These look like checkpoints or evaluation on {suspects} alone. Make them rarer, write "
        "checkpoints asynchronously or in shards, and spread evaluation over all ranks.",
    ),
    "turns": Row(
        "the ranks take turns to be late",
        "A different rank is late from step to step. Look for batches or sequences of uneven "
        "length, and for garbage collection or logging that falls on different steps.",
    ),
    "port": Row(
        "a network port that the job depends on is faulty",
        "Repair the port, as its network_fault says. The job's own layout may be fine.",
        _NETWORK,
    ),
    # What holds a rank up on the host. The text follows its name.
    "storage": Row(
        "is blocked on storage",
        "Check the file system or server that it reads from. Copy the data to a local disk, pack "
        "small files into shards, or read further ahead with more workers.",
    ),
    "lock": Row(
        "waits for a lock",
        "Find what holds the lock: another rank, worker or thread. `lslocks` lists locks on files. "
        "A lock that was held when a worker was forked stays held in that worker.",
    ),
    "network": Row(
        "waits for the network",
        "Check the server that this line calls, and give the call a timeout. Download data and "
        "models before the run, to a local disk.",
    ),
    "short_of_cpu": Row("is short of CPU", _MORE_CORES),
    "busy_loader": Row(
        "is busy and cannot keep up",
        "Give its loader more workers and cores, or do less for each sample: preprocess once "
        "beforehand, or decode on the GPU. See whether its samples are larger.",
    ),
    "slow_thread": Row(
        "waits for another of its threads",
        "Make that thread's line faster, or share its work among more threads. If it computes in "
        "Python, use processes, such as a DataLoader's workers.",
    ),
    "main_ended": Row(
        "cannot exit, though its main thread has ended",
        "If it should not have ended yet, read its traceback in the job's output. A thread or "
        "child process, such as a logger's, keeps it alive: stop it on exit, or make it a daemon.",
    ),
    "own_code": Row(
        "is held up in its own code",
        "Look for what this rank alone does in a step, such as logging, evaluation or saving. If "
        "it is slow, do it less often or in a background thread; if it never returns, find what it "
        "waits for.",
    ),
    "other_collective": Row(
        "is in another collective than its peers",
        "It may have raised an exception that a `finally` block holds back, run out of batches "
        "before its peers, or taken another branch. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each "
        "collective.",
    ),
    "stopped": Row(
        "is stopped by a signal or a debugger",
        "Continue it with `kill -CONT`, or detach its debugger.",
    ),
    "gone": Row(
        "has exited",
        "Look for its error in the job's output, and for an out-of-memory kill in the kernel log. "
        "The others cannot go on without it.",
    ),
    # Why a rank is short of CPU.
    "run_queue": Row("it waits in the run queue", _MORE_CORES),
    "quota": Row(
        "its cgroup's CPU quota throttles it",
        "Raise the CPU limit of its cgroup or container, or run fewer workers and threads.",
    ),
    "pinned": Row(
        "it waits in the run queue, pinned to fewer cores than its peers",
        "Widen its CPU binding (--cpu-bind, taskset), or move other work off its cores.",
    ),
    "shared_cores": Row(
        "it is pinned to the same cores as another rank",
        "Bind each rank to cores of its own (--cpu-bind, taskset, numactl).",
    ),
    # What stacks or a trace add to advice. The text replaces the title.
    "hot_line": Row(
        "The GPUs wait for the CPU",
        "Make that line faster or rarer, or move it to a background thread, so that the GPU has "
        "work meanwhile.",
    ),
    "cpu_loader": Row("The input pipeline holds the program up", _FASTER_LOADER),
    # The part of a traced step that a late rank has more of. The text follows "It is".
    "compute": Row(
        "computing",
        "Even out the work: batches of equal length, or another split of the model. Compare its "
        "kernels with another rank's (`gpumond report --compare`); if all are slower, look at that "
        "GPU's clock and temperature.",
    ),
    "data_loading": Row(
        "loading data",
        "Look at that rank's input: its share of the data, its disk, its loader's workers and its "
        "CPUs.",
    ),
    "idle": Row(
        "idle",
        "Look at what that rank does between kernels and the others do not. With stacks, "
        "`gpumond profile` names the cause and the line.",
    ),
    # What Flight Recorder dumps show.
    "missed": Row(
        "{who} missed {call}",
        "Find what the suspects did after their last call: read their logs, or run `gpumond why` "
        "while the job still hangs.",
    ),
    "mismatched": Row("{who} made another call than the rest, at {call}", _SAME_CALLS),
    "deadlock": Row("{who} missed {call}, in a deadlock", _SAME_CALLS),
    "no_dump": Row(
        "{who} left no readable dump, and may have missed {call}",
        "Read the suspects' logs and their nodes' kernel logs: a rank that crashes or is killed "
        "writes no dump. Check too that their dumps were not left on another node.",
    ),
    "not_started": Row("{who} never started {call}", _FAILED_GPU),
    "unfinished": Row("{who} never finished {call}", _FAILED_GPU),
    "stuck": Row(
        "no rank is seen to have missed {call}, but none finished it",
        "If the job did hang, check the network and the GPUs: look for Xids, and run with "
        "NCCL_DEBUG=INFO. With TORCH_NCCL_ENABLE_TIMING=1, dumps show whose GPU never started a "
        "call.",
    ),
    # Why a GPU is slow. The text follows "is" or "are".
    "thermal": Row("slowed by heat", "Check its fans, airflow or coolant, and the inlet air."),
    "power_brake": Row(
        "slowed by the power brake", "Check the node's power supplies, and the BMC's event log."
    ),
    "hardware_slowdown": Row(
        "slowed by the hardware's protection",
        "Check its cooling and power cables, and the BMC's event log.",
    ),
    "lowered_cap": Row(
        "held at a lowered power limit",
        "If that is not meant, restore the limit with `nvidia-smi -i {gpu} -pl WATTS`, and check "
        "the BMC's cap.",
    ),
    "power_limit": Row(
        "set to the wrong power limit",
        "Set the limit with `nvidia-smi -i {gpu} -pl WATTS`, and check the BMC's cap.",
    ),
    "hot_idle": Row("hot while idle", "Check its heat sink, fans, airflow or coolant."),
    "held_memory": Row(
        "holding memory for no process",
        "Look for what still has it open with `fuser -v /dev/nvidia*`, and end that. If nothing "
        "has, drain the node and reset the GPU.",
    ),
    "low_clock": Row(
        "held at a low clock",
        "See `nvidia-smi -q -d PERFORMANCE,CLOCK -i {gpu}` for locked clocks, and check its "
        "cooling.",
    ),
}
# The causes that have no text, since their evidence describes them.
_STEPS = {
    # What stacks, traces and dumps show.
    "split_collectives": "The ranks are in different collectives, and neither group is the "
    "larger. Some may have raised an exception, run out of batches or taken another branch before "
    "those lines.",
    "was_stopped": "Find what stopped it: a signal such as Ctrl-Z's, or a debugger.",
    "no_hot_line": "No single line in the stacks explains it. A trace (`gpumond profile --trace`) "
    "or line_profiler shows what takes the time between kernels.",
    "traced_gaps": "Open the trace in Perfetto or Nsight Systems and see what the host does in "
    "the gaps, or let `gpumond profile` name the line. Tracing slows the host, so check that an "
    "untraced run has the gaps too.",
    "pageable_copies": f"{_SEND_LESS} Copy from pinned memory (pin_memory=True). {_OVERLAP}",
    "pinned_copies": f"{_SEND_LESS} {_OVERLAP}",
    "fp16_unused": _PRECISION.format(
        "fp16 (torch.autocast with float16, and a GradScaler for training)"
    ),
    "bf16_unused": _PRECISION.format("bf16 (torch.autocast) or allow TF32"),
    "unmatched_send": "Look for an Xid in the kernel logs of these ranks' nodes: a GPU that fails "
    "in a send or receive looks like this. If there is none, check that each send has its receive, "
    "in the same order.",
    # Unused GPUs, stray processes and faults of the hardware.
    "loaded": "A process is loaded and runs nothing. See whether it has finished, waits for input "
    "or is stuck on the host, and end it if it is done.",
    "wrong_gpu": "See whether the job overrides CUDA_VISIBLE_DEVICES. ConstrainDevices=yes in "
    "cgroup.conf keeps every job to its own GPUs.",
    "wrong_pod": "See whether the pod is privileged or sets NVIDIA_VISIBLE_DEVICES. Either gives "
    "it GPUs that it did not request.",
    "no_job": "It was left by a job that has ended, or started without asking the scheduler for "
    "a GPU. Ask its user, then end it. If it is the site's own, name it in "
    "--slurm.allowed-processes or --slurm.allowed-cgroups, which hold under any scheduler.",
    "port_down": "See `ibstat` or `rdma link`, the kernel log, the cable and the switch's port; "
    "the state INIT means no subnet manager. If it is meant to be down, run `gpumond clear -i "
    "{port}`.",
    "port_flapping": f"Jobs that span nodes stall or fail, so drain the node. {_CABLE}",
    "port_bounced": "Nothing, unless it recurs. A job that failed just then may be resubmitted.",
    "port_slow": "Compare its width and speed with the switch's port (`mlxlink`), or see whether "
    f"its bond has lost a member. {_CABLE}",
    "port_errors": f"Retries slow every collective. See its error rate in `mlxlink -c`. {_CABLE}",
    "port_unreadable": "Look for the adapter's firmware timeouts in the kernel log. If it does "
    "not come back, drain and reboot the node.",
    "ports_missing": "Compare `ibstat` or `rdma link` with a sound node's, and check the cables, "
    "the adapters' driver and the subnet manager.",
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
    "ecc": "Distrust the job that met them. Reset the GPU when it is next free.",
    "remap_failed": "Drain the node and ask the vendor for a replacement.",
    "remap_pending": "Reset the GPU when it is next free.",
    "retirement_pending": "Reboot the node when it is next free.",
    "reboot_needed": "Drain and reboot the node.",
    "imex_recovery": "The GPU needs no reset, but jobs that share memory across nodes may fail. "
    "See `nvidia-imex-ctl -N`, and restart nvidia-imex on the domain's nodes when they are free.",
    "bus_reset_needed": "Drain the node, run `gpumond pause`, and reset the GPU's PCIe bus; a "
    "reboot does that too.",
    "host_reboot_needed": "Drain the node, and reboot the whole system: the host, if this is a "
    "virtual machine.",
    "uncontained_ecc": _RESET_AND_CLEAR,
    "xid_reset": _RESET_AND_CLEAR,
    "xid": "Nothing for now. Tell the vendor if it recurs.",
    "xid_unknown": _KERNEL_LOG,
    "xid_of_job": "Restart the job. Suspect the GPU only if unrelated jobs meet the same error.",
}
CAUSES |= {cause: Row("", step) for cause, step in _STEPS.items()}

# The XIDs that call for another step than their cause does.
XID_STEPS = {
    **dict.fromkeys(
        (13, 31, 43, 137), "Restart the job, and run it under compute-sanitizer if that recurs."
    ),
    **dict.fromkeys(
        (64, 143),
        "Drain the node, reset the GPU, and send nvidia-bug-report.sh's output to the vendor.",
    ),
    **dict.fromkeys(range(144, 151), _KERNEL_LOG),
    45: "Nothing.",
    54: "Drain the node and check the power cables.",
    63: _STEPS["remap_pending"],
    74: f"Read `gpumond nvlink -e -i {{gpu}}`. {_RESET_AND_CLEAR}",
    78: "Match the guest's driver to the host's.",
    79: "Drain and reboot the node; check power and seating.",
    94: "Restart that job; others may go on.",
    136: "Drain the node, reset the GPU and inspect the link.",
    142: "Tell the vendor.",
    151: "Restart the virtual machine.",
    154: "Run `gpumond check`.",
}


def step(
    kind: str, cause: str | None, gpus: Sequence[Card] = (), owner: bool = False, whom: str = ""
) -> str:
    """The cause's step, or else the kind's. `whom` names GPUs that lie on several nodes."""
    of_kind = FINDINGS.get(kind) or ADVICE[kind]
    row = CAUSES.get(cause or "", of_kind)
    return about((owner and (row.for_owner or of_kind.for_owner)) or row.step, gpus, whom)


def about(step: str, gpus: Sequence[Card], whom: str = "", port: str = "PORT") -> str:
    """Fills in a step's fields."""
    indexes = sorted({card.index for card in gpus})
    address = gpus[0].pci_bus_id if len(gpus) == 1 else None
    return step.format(
        suspects=whom or gpu_names(indexes),
        gpu=",".join(map(str, indexes)),
        port=printable(port),
        lspci=f"lspci -vv -s {printable(address)}" if address else "lspci -vv",
    )
