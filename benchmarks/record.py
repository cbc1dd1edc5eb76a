"""Records one GPU playing each part that a rank can play, for the accuracy benchmark.

    python benchmarks/record.py FOLDER [SECONDS_A_PHASE]

Needs a GPU, PyTorch, torchvision and CuPy. Writes trace.csv (5 Hz) and phases.json.
"""

import csv
import json
import sys
import threading
import time
from pathlib import Path

import cupy
import pynvml
import torch
import torchvision

COLUMNS = (
    "t,util_gpu,util_mem,power_w,power_limit_w,mem_used_mib,sm_mhz,temp_c,clock_reasons,processes"
)

# Polls a flag in memory from a few blocks, as a collective does while its peer is late.
POLL = r"""
extern "C" __global__ void poll(volatile int *flag, long long nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (!*flag && now - start < nanoseconds);
}
"""


def sample(path, done):
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    with path.open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(COLUMNS.split(","))
        while not done.wait(0.2):
            rates = pynvml.nvmlDeviceGetUtilizationRates(gpu)
            rows.writerow([
                f"{time.time():.3f}", rates.gpu, rates.memory,
                pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
                pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) // 1000,
                pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used >> 20,
                pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
                pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
                pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
                len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)),
            ])  # fmt: skip


def training(model, *shape):
    model, batch = model.cuda(), torch.randn(shape, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            output = model(batch)
        (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def step_seconds(step):
    for _ in range(5):
        step()
    start = time.time()
    for _ in range(5):
        step()
    return (time.time() - start) / 5


def parts():
    """Each phase's name and its step."""
    kernel, flag = cupy.RawKernel(POLL, "poll"), cupy.zeros(1, cupy.int32)

    def spin(seconds, blocks=16):
        kernel((blocks,), (512,), (flag, cupy.int64(seconds * 1e9)))
        torch.cuda.synchronize()

    jobs = {
        "vit": lambda: training(torchvision.models.vit_b_16(), 256, 3, 224, 224),
        "mobilenet": lambda: training(torchvision.models.mobilenet_v2(), 384, 3, 224, 224),
        "lstm": lambda: training(torch.nn.LSTM(1024, 1024, 4), 256, 256, 1024),
    }
    for job, build in jobs.items():
        step = build()
        seconds = step_seconds(step)
        yield f"{job}-healthy", step
        for lag in (0.6, 2) if job == "vit" else (1, 4):
            pause = lag * seconds
            yield f"{job}-waiting-{lag}", lambda s=step, p=pause: (s(), spin(p))
            yield f"{job}-stalled-{lag}", lambda s=step, p=pause: (s(), time.sleep(p))
    yield "hang-spinning", lambda: spin(2)
    yield "hang-spinning-wide", lambda: spin(2, blocks=132)
    yield "hang-asleep", lambda: time.sleep(1)
    small, pinned = torch.rand(512, 512, device="cuda"), torch.empty(2**28).pin_memory()
    yield "copies", lambda: pinned.cuda()
    yield "in-cache", lambda: torch.linalg.eigh(small + small.T)
    yield "small-batch", training(torchvision.models.resnet18(), 8, 3, 224, 224)


def main(folder, seconds=11.0):
    folder.mkdir(parents=True, exist_ok=True)
    pynvml.nvmlInit()
    done, phases = threading.Event(), []
    threading.Thread(target=sample, args=(folder / "trace.csv", done)).start()

    def play(name, step):
        start, steps = time.time(), 0
        while time.time() < start + seconds:
            step()
            steps += 1
        phases.append({"name": name, "start": start, "end": time.time(), "steps": steps})

    try:
        play("idle-no-process", lambda: time.sleep(1))
        for name, step in parts():
            play(name, step)
    finally:
        done.set()
        (folder / "phases.json").write_text(json.dumps(phases, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(float, sys.argv[2:]))
