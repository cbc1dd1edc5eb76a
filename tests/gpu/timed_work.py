"""Workloads for timed_ranks.py. Each gives the work between two collectives.

They are unlike on purpose: dense and narrow kernels, bound by arithmetic, memory or launches.
"""

import torch
from torch import nn

HALF = torch.bfloat16


def training(model, loss, autocast=True):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        with torch.autocast("cuda", HALF, enabled=autocast):
            value = loss(model)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_images(model, batch):
    images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    model = model.to(memory_format=torch.channels_last)
    return training(model, lambda model: model(images).float().square().mean())


def encoder(width, layers, batch, length):
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
    tokens = torch.randn(batch, length, width)
    model = nn.TransformerEncoder(layer, layers)
    return training(model, lambda model: model(tokens).float().square().mean())


def replayed(work, times):
    """As a CUDA graph, so that the host leaves no gaps."""
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda: [graph.replay() for _ in range(times)]


def vit():
    from torchvision.models import vit_b_16

    return on_images(vit_b_16(), 256)


def mobilenet():
    from torchvision.models import mobilenet_v3_large

    return on_images(mobilenet_v3_large(), 512)


def convnext():
    from torchvision.models import convnext_base

    return on_images(convnext_base(), 192)


def bert():
    return encoder(1024, 24, 96, 512)


def small_batch():
    return encoder(768, 12, 16, 256)


def lstm():
    words = torch.randn(256, 128, 1024)
    model = nn.LSTM(1024, 1024, 4)
    return training(model, lambda model: model(words)[0].square().mean(), autocast=False)


def embeddings():
    ids = torch.randint(0, 4_000_000, (2**17, 64))
    model = nn.Sequential(nn.EmbeddingBag(4_000_000, 128), nn.Linear(128, 1024), nn.Linear(1024, 1))
    step = training(model, lambda model: model(ids).float().square().mean())
    return lambda: [step() for _ in range(8)]


def fft():
    field = torch.randn(512, 512, 512, dtype=torch.complex64)
    return lambda: [torch.fft.ifftn(torch.fft.fftn(field)).shape for _ in range(60)]


def serving():
    """Token after token for a small batch, bound by the reading of the weights."""
    blocks = [nn.Linear(*shape) for _ in range(32) for shape in ((2048, 8192), (8192, 2048))]
    model = nn.Sequential(
        *(nn.Sequential(block, nn.LayerNorm(block.out_features)) for block in blocks)
    )
    model, tokens = model.to(HALF).requires_grad_(False), torch.randn(16, 2048, dtype=HALF)
    return replayed(lambda: model(tokens), 100)


def narrow():
    """Matrix products that are too small for all of the SMs, and that never pause."""
    a, b = torch.randn(1024, 1024, dtype=HALF), torch.randn(1024, 512, dtype=HALF)
    return replayed(lambda: [a @ b for _ in range(200)], 150)


def solver():
    """Factorizations, in which narrow and wide kernels alternate."""
    matrix = torch.randn(12288, 12288, dtype=torch.float64)
    return lambda: [torch.linalg.lu_factor_ex(matrix)[2] for _ in range(2)]


def layers():
    """One layer of a sharded model, which has a collective after each."""
    a = torch.randn(8192, 8192, dtype=HALF)
    return lambda: [torch.softmax(a @ a, -1) for _ in range(14)]


PARTS = {"layers": 12}  # of a step, where that is not one
