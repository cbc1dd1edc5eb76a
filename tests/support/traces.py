"""Small traces in the form that PyTorch's profiler writes. Times are in microseconds."""

import json

BF16 = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
PAGEABLE = "Memcpy HtoD (Pageable -> Device)"
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def event(category, name, start, length, device=0):
    return {"ph": "X", "cat": category, "name": name, "pid": device, "ts": start, "dur": length}


def write_trace(folder, *events, major=9):
    path = folder / "trace.json"
    trace = {"deviceProperties": [{"id": 0, "computeMajor": major}], "traceEvents": events}
    path.write_text(json.dumps(trace, indent=1))
    return str(path)
