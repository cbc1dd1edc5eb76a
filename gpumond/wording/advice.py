"""The fixed words of the advice."""

from gpumond.traces.tensor_cores import TensorCores

_OPERATORS = (
    "This is the machine and not your program: tell the cluster's operators, and ask for "
    "another node meanwhile (--exclude)."
)

_SEND_LESS = (
    "Send less: keep data on the GPU, or send it small (uint8, cropped) and convert it there."
)
_OVERLAP = "Copy with non_blocking=True on a stream of its own, so that copies overlap kernels."
# For where a trace shows what memory the copies come from.
PIN_COPIES = f"{_SEND_LESS} Copy from pinned memory (pin_memory=True). {_OVERLAP}"
OVERLAP_COPIES = f"{_SEND_LESS} {_OVERLAP}"

# By what the cards have. None is for cards that are not known.
USE_TENSOR_CORES = {
    cores: f"If the work is matrix products or convolutions, run it in {how}, and keep dimensions "
    "multiples of 8. Other arithmetic cannot use them."
    for cores, how in {
        None: "half precision (torch.autocast)",
        TensorCores.FP16: "fp16 (torch.autocast with float16, and a GradScaler for training)",
        TensorCores.BF16: "bf16 (torch.autocast) or allow TF32",
    }.items()
}

# By kind: the title, and what to do.
WORDING = {
    "fewer_gpus": (
        "Ask for fewer GPUs",
        "Ask only for the GPUs that the program uses; the job will also start sooner. If it was "
        "meant to use them all, start one process for each GPU (torchrun, or srun with one task "
        "a GPU) and check CUDA_VISIBLE_DEVICES.",
    ),
    "hang": (
        "The job hung",
        "Look for a collective that not all ranks call, and rerun with NCCL_DEBUG=INFO. "
        "`gpumond profile --on-hang`, or a short timeout in init_process_group, ends the next hang "
        "sooner.",
    ),
    "host_bound": (
        "The GPUs are often idle",
        "GPU readings do not show why: the program may be busy elsewhere, or a server may wait for "
        "requests. With stacks, `gpumond profile` names the cause and the line. A trace "
        "(`gpumond profile --trace`) or line_profiler also shows what runs between kernels.",
    ),
    "input_pipeline": (
        "The input pipeline starves the GPUs",
        "Give the data loader more workers and the job more CPUs (num_workers, --cpus-per-task), "
        "keep the workers alive between epochs, read from a local disk, or decode on the GPU.",
    ),
    "slow_rank": (
        "One rank holds the rest up",
        "Compare that rank with another in the PyTorch profiler or Nsight Systems.",
    ),
    "slow_hardware": ("This is the machine, so tell the operators", _OPERATORS),
    "outside_wait": (
        "The GPUs wait",
        "For a cause that all ranks share, look at the network, at the size of the collectives and "
        "at uneven batches.",
    ),
    "communication": (
        "Communication holds the job up",
        "Overlap it with compute (DDP's buckets, FSDP's prefetch, async_op=True), or send less: "
        "accumulate gradients under no_sync(), reduce in 16 bits, or give each GPU a larger batch. "
        "Check with NCCL_DEBUG=INFO that NCCL uses NVLink and InfiniBand, and not sockets.",
    ),
    "host_copies": (
        "Host-to-device copies dominate",
        f"{OVERLAP_COPIES} If they come from pageable memory, pin it first (pin_memory=True).",
    ),
    "tensor_cores": ("Tensor cores go unused", USE_TENSOR_CORES[None]),
    "larger_batch": (
        "Memory leaves room for a larger batch",
        "The kernels are too small to fill the GPU. Double the batch while it fits, and adjust "
        "the learning rate. If the batch must stay, try torch.compile or CUDA graphs, or a "
        "smaller GPU.",
    ),
    "small_kernels": (
        "Kernels are too small to keep the GPUs busy",
        "The host cannot launch them as fast as they finish. Fuse them with torch.compile, replay "
        "them as a CUDA graph, and keep .item() and printing out of the inner loop.",
    ),
    "long_idle": (
        "The GPUs stand idle for long stretches",
        "Move downloads, preprocessing and analysis into jobs with no GPU, cache what is "
        "compiled, and save checkpoints in the background.",
    ),
}

# By the cause of a `throttled` finding. Each follows "is" or "are".
SLOWDOWNS: dict[str | None, str] = {
    "thermal": "slowed by heat",
    "power_brake": "slowed by the power brake",
    "hardware_slowdown": "slowed by the hardware's protection",
    "lowered_cap": "held at a lowered power limit",
    "low_clock": "held at a low clock",
}

OTHER_NODES = (
    "If the job has nodes that are not in these files, a rank there may be late: `gpumond job "
    "{job}` compares all nodes, and so does one `gpumond report` of all their files."
)
TAKING_TURNS = (
    "To even the ranks out, look for batches or sequences of uneven length, and for garbage "
    "collection or logging that falls on different steps."
)
SEE_THE_WAITS = (
    "While the job runs, `gpumond why` shows where its ranks wait. A run under `gpumond profile "
    "--trace` shows which collectives take the time."
)
WAITS_FOR_CPU = "The GPUs wait for the CPU"
HANG_GOES_ON = (
    "If it still hangs, take a stack of {whom} with `gpumond why` or `py-spy dump` before it ends."
)
HOT_LINE = (
    "Make that line faster or rarer, or move it to a background thread, so that the GPU has work "
    "meanwhile."
)
NO_HOT_LINE = (
    "No single line in the stacks explains it. A trace "
    "(`gpumond profile --trace`) or line_profiler shows what takes the time between kernels."
)
TRACED_GAPS = (
    "Open the trace in Perfetto or Nsight Systems and see what the host does in the gaps, or let "
    "`gpumond profile` name the line. Tracing slows the host, so check that an untraced run has "
    "the gaps too."
)
TRACED_MORE_WORK = (
    "Even out the work: batches of equal length, or another split of the model. Compare its "
    "kernels with another rank's (`gpumond report --compare`); if all are slower, look at that "
    "GPU's clock and temperature."
)
IN_LOADER = (
    "Look at that rank's input: its share of the data, its disk, its loader's workers and its CPUs."
)
ON_HOST = (
    "Look at what that rank does between kernels and the others do not, such as logging or "
    "checkpoints. With stacks, `gpumond profile` names the cause and the line."
)

# By a finding's cause: how the evidence ends, and what to do.
HOLDUP_CAUSES: dict[str | None, tuple[str, str]] = {
    None: ("", WORDING["slow_rank"][1]),
    "host_stall": (
        ", where the host does not keep up",
        "Look at what that rank does between kernels and the others do not. With stacks, "
        "`gpumond profile` names the cause and the line; so does line_profiler.",
    ),
    "pauses": (
        ", in pauses that look like checkpoints or evaluation",
        "Make them rarer, write checkpoints asynchronously or in shards, and spread evaluation "
        "over all ranks.",
    ),
    "more_work": (
        ", where there is more work to do",
        "Even out the work: batches of equal length, or another split of the model. Nsight "
        "Systems or the PyTorch profiler shows the kernels that take longer on that rank.",
    ),
    "slowed": (
        ", where heat or a power cap holds the clock down",
        _OPERATORS,
    ),
    "link": (
        ", where an NVLink is degraded",
        "This is the machine and not your program: send the output of `gpumond nvlink` to the "
        "cluster's operators, and ask for another node meanwhile (--exclude).",
    ),
}
