"""Trains ResNet-50 on one GPU, well or with one known flaw. Nothing is downloaded.

python workloads.py starved --seconds 20 --trace trace.json.gz
"""

import argparse
import io
import itertools
import json
import time
from pathlib import Path

import torch
import torchvision
from PIL import Image
from torch.nn import functional
from torchvision import transforms

DEVICE = "cuda"
CLASSES, SIDE, TRACED_STEPS = 1000, 224, 4


class Photos(torch.utils.data.Dataset):
    """Decodes and crops a JPEG for each sample, as a loader for ImageNet does."""

    def __init__(self):
        self.jpeg = io.BytesIO()
        transforms.ToPILImage()(torch.rand(3, 375, 500)).save(self.jpeg, "JPEG")
        self.augment = transforms.Compose(
            [transforms.RandomResizedCrop(SIDE), transforms.ToTensor()]
        )

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.augment(Image.open(io.BytesIO(self.jpeg.getvalue())))


def resident(batch=256):
    """The data is on the GPU already."""
    return itertools.repeat(torch.randn(batch, 3, SIDE, SIDE, device=DEVICE))


def starved(batch=128):
    """The training process itself decodes every image, between steps."""
    torch.set_num_threads(1)
    for images in torch.utils.data.DataLoader(Photos(), batch, pin_memory=True):
        yield images.to(DEVICE, non_blocking=True)


def copies(batch=128):
    """Full-size frames cross the bus as float32 from pageable memory, and only then shrink."""
    frames = torch.rand(1, 3, 1024, 1024).repeat(batch, 1, 1, 1)
    while True:
        yield functional.interpolate(frames.to(DEVICE), size=SIDE)


WORKLOADS = {"healthy": resident, "starved": starved, "copies": copies, "fp32": resident}


def trainer(batches, mixed_precision):
    model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    torch.backends.cudnn.allow_tf32 = mixed_precision

    def step():
        images = next(batches).contiguous(memory_format=torch.channels_last)
        labels = torch.randint(CLASSES, (len(images),), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed_precision):
            loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def trace(step, path):
    """Saves a trace, and beside it PyTorch's own table of the same events."""
    with torch.profiler.profile() as profiler:
        for _ in range(TRACED_STEPS):
            step()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(path))
    averages = [
        {
            "name": row.key,
            "device": row.device_type.name,
            "calls": row.count,
            "device_us": row.self_device_time_total,
            "cpu_us": row.cpu_time_total,
        }
        for row in profiler.key_averages()
    ]
    path.with_name(path.name.split(".")[0] + ".averages.json").write_text(json.dumps(averages))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--trace", type=Path, help="NAME.json[.gz]; adds NAME.averages.json")
    args = parser.parse_args()

    step = trainer(WORKLOADS[args.workload](), mixed_precision=args.workload != "fp32")
    step()
    torch.cuda.synchronize()
    steps, end = 0, time.monotonic() + args.seconds
    while time.monotonic() < end:
        step()
        steps += 1
    torch.cuda.synchronize()
    print(f"{args.workload}: {steps} steps in {args.seconds:g} s", flush=True)
    if args.trace:
        trace(step, args.trace)


if __name__ == "__main__":
    main()
