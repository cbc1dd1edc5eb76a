"""Loads the GPU. Each line on standard input, `train` or `spin`, sets what it does next."""

import select
import sys

import torch

width = 4096
layers = [torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(8)]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
batch = torch.randn(8192, width, device="cuda")


def train():
    with torch.autocast("cuda", torch.bfloat16):
        model(batch).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def spin():
    torch.cuda._sleep(10**9)


step = None
while True:
    if step is None or select.select([sys.stdin], [], [], 0)[0]:
        if not (word := sys.stdin.readline().strip()):
            break
        step = {"train": train, "spin": spin}[word]
        step()
        print(word, flush=True)
    step()
    torch.cuda.synchronize()
