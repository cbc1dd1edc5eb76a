"""Programs that know nothing of gpumond: traced.py KIND SECONDS [TRACE].

Each prints its steps in every second. With TRACE, it runs PyTorch's profiler over 20 steps.
At its end it joins all its threads.
"""

import json
import sys
import threading
import time

# Spinning draws little power, so the clock holds still from run to run. The host waits in a call.
SPIN_CYCLES = 20_000_000


def training(width, batch, compiled=False, spin=False):
    import torch

    layers = [m for _ in range(4) for m in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    update = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
    data = torch.randn(batch, width).pin_memory()
    batches = iter(torch.utils.data.DataLoader(range(10**8), batch_size=None))

    def step():
        next(batches)
        optimizer.zero_grad()
        loss = model(data.cuda(non_blocking=True)).square().mean()
        loss.backward()
        update()
        if spin:
            torch.cuda._sleep(SPIN_CYCLES)
        loss.item()

    return step


def graphs():
    import torch

    x = torch.ones(2**20, device="cuda")

    with torch.cuda.graph(lasting := torch.cuda.CUDAGraph()):
        x.cos_()

    def step():
        lasting.replay()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.sin_()
            time.sleep(0.05)  # so that tracing is due to start and stop within a capture
        graph.replay()

    return step


def inference(spin=False):
    """It makes no steps, so tracing starts and stops anywhere."""
    import torch

    x = torch.ones(64, 64, device="cuda")

    def step():
        for _ in range(10):
            y = (x @ x).relu()
        if spin:
            torch.cuda._sleep(SPIN_CYCLES)
        y.sum().item()

    return step


def in_a_thread(step):
    """The main thread only waits, so tracing cannot hold the work."""
    seconds = iter([18])

    def steps():
        until = time.monotonic() + next(seconds, 0.01)
        while time.monotonic() < until:
            step()

    def run():
        (thread := threading.Thread(target=steps)).start()
        thread.join()

    return run


KINDS = {
    "torch": lambda: training(4096, 2048),
    "torch-tiny": lambda: training(64, 8),
    "torch-spin": lambda: training(1024, 1024, spin=True),
    "compiled": lambda: training(4096, 2048, compiled=True),
    "graphs": graphs,
    "inference": inference,
    "thread": lambda: in_a_thread(inference(spin=True)),
    "inference-spin": lambda: inference(spin=True),
}

if __name__ == "__main__":
    step, rates = KINDS[sys.argv[1]](), []
    step()
    for _ in range(int(sys.argv[2])):
        began, steps = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < 1:
            step()
            steps += 1
        rates.append(round(steps / took, 1))
    if sys.argv[3:]:
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(20):
                step()
        profiler.export_chrome_trace(sys.argv[3])
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    print(json.dumps(rates))
