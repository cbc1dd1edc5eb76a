"""Small traces in the form that PyTorch's profiler writes. Times are in microseconds."""

import json

BF16 = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
PAGEABLE = "Memcpy HtoD (Pageable -> Device)"
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start, length, device=0, **args):
    times = {"ts": start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, "pid": device, **times, "args": args}


def write_trace(folder, *events, major=9, rank=None, **more):
    path = folder / ("trace.json" if rank is None else f"worker{rank}.json")
    trace = {"deviceProperties": [{"id": 0, "computeMajor": major}], "traceEvents": events}
    if rank is not None:
        trace["distributedInfo"] = {"rank": rank}
    path.write_text(json.dumps(trace | more))
    return str(path)
