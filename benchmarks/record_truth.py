"""Records a real GPU beside tests/gpu/timed_ranks.py, laid out as tests/data/truth-h200.

python -m benchmarks.record_truth FOLDER WORKLOAD,... PHASE=SECONDS...
"""

import gzip
import subprocess
import sys
import time
from pathlib import Path

import pynvml as nvml

RANKS = Path(__file__).parents[1] / "tests/gpu/timed_ranks.py"
GPM = {"graphics": 1, "sm_active": 2, "sm_occupancy": 3, "tensor": 5, "dram": 10}
GPM |= {"pcie_tx_mibps": 20, "pcie_rx_mibps": 21, "integer": 4, "fp64": 11, "fp32": 12, "fp16": 13}
LEVELS = {
    "util_gpu": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "util_mem": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).memory,
    "power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "mem_used_mib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used >> 20,
    "sm_mhz": lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
    "temp_c": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, 0),
    "clock_reasons": nvml.nvmlDeviceGetCurrentClocksEventReasons,
}


def gpm(samples):
    request = nvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(GPM)
    request.sample1, request.sample2 = samples
    metrics = request.metrics[: len(GPM)]
    for metric, number in zip(metrics, GPM.values(), strict=True):
        metric.metricId = number
    nvml.nvmlGpmMetricsGet(request)
    return [f"{metric.value:.1f}".replace("nan", "") for metric in metrics]


def record(gpu, job, trace, power):
    print("t", *LEVELS, *(f"gpm_{name}" for name in GPM), sep=",", file=trace)
    print("t,power_w", file=power)
    samples, last = [nvml.nvmlGpmSampleAlloc() for _ in range(2)], 0
    nvml.nvmlGpmSampleGet(gpu, samples[1])
    while job.poll() is None:
        time.sleep(0.2 - time.time() % 0.2)
        samples.reverse()
        nvml.nvmlGpmSampleGet(gpu, samples[1])
        levels = [read(gpu) for read in LEVELS.values()]
        print(f"{time.time():.3f}", *levels, *gpm(samples), sep=",", file=trace)
        for sample in nvml.nvmlDeviceGetSamples(gpu, nvml.NVML_TOTAL_POWER_SAMPLES, 0)[1]:
            if sample.timeStamp > last + 5000:  # a sample's time moves a little from call to call
                last = sample.timeStamp
                print(f"{last / 1e6:.3f},{sample.sampleValue.uiVal / 1000:.0f}", file=power)


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    steps = folder / "steps.csv"
    nvml.nvmlInit()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with (
        subprocess.Popen(
            [*launcher, "--master-addr=127.0.0.1", RANKS, steps, *sys.argv[2:]]
        ) as job,
        gzip.open(folder / "trace.csv.gz", "wt") as trace,
        gzip.open(folder / "power.csv.gz", "wt") as power,
    ):
        try:
            record(nvml.nvmlDeviceGetHandleByIndex(0), job, trace, power)
        finally:
            job.terminate()
    steps.with_suffix(".csv.gz").write_bytes(gzip.compress(steps.read_bytes()))
    steps.unlink()


if __name__ == "__main__":
    main()
