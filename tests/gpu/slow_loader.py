"""Two NCCL ranks on one GPU, of which rank 1 loads slowly: torchrun --nproc-per-node 2 THIS_FILE"""

import os
import time

import torch
import torch.distributed as dist

RANK, STEPS, LOAD_SECONDS = int(os.environ["RANK"]), 150, 0.1


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(LOAD_SECONDS * RANK)
        return torch.randn(64, 512)


def main():
    # NCCL refuses two ranks on one GPU unless they claim two hosts; they then use sockets.
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in torch.utils.data.DataLoader(Samples()):
        optimizer.zero_grad()
        loss = model(batch.cuda()).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
