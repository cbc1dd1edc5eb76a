"""A made-up sysfs, with InfiniBand and RoCE ports in the kernel's formats.

Each of the stand-in's GPUs has a PCIe switch of its own, and each pair a NUMA node.
"""

from pathlib import Path

COUNTERS = (
    *("link_downed", "symbol_error", "port_rcv_errors", "link_error_recovery"),
    *("local_link_integrity_errors", "port_xmit_data", "port_xmit_discards", "port_xmit_wait"),
)
UP, DOWN = "4: ACTIVE", "1: DOWN"


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / "draft").write_text(f"{value}\n")
        (folder / "draft").replace(folder / name)  # so that no reader sees half of it


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


class Sysfs:
    def __init__(self, root, gpus=4):
        """Starts with the ports mlx5_0 and up, one beside each GPU."""
        self.root, self._buses = Path(root), iter(range(0x40, 0x100))
        for index in range(gpus):
            self._device(index, f"0000:{0x1A + index:02x}:00.0")
            self.add(f"mlx5_{index}", index)

    def add(self, name, switch, state=UP, gbps=400, layer="InfiniBand", board="MT_0000000838"):
        device = self._device(switch, f"0000:{next(self._buses):02x}:00.0")
        adapter = device / "infiniband" / name
        write(adapter, hca_type="MT4129", board_id=board)
        write(adapter / "ports/1", state=state, link_layer=layer, rate=f"{gbps} Gb/sec (4X NDR)")
        write(adapter / "ports/1/counters", **dict.fromkeys(COUNTERS, 0))
        link(adapter / "device", device)
        link(self.adapter(name), adapter)

    def adapter(self, name):
        return self.root / "class/infiniband" / name

    def set(self, name, **files):
        write(self.adapter(name) / "ports/1", **files)

    def count(self, name, **counters):
        write(self.adapter(name) / "ports/1/counters", **counters)

    def _device(self, switch, address):
        bridge = f"0000:{0x10 + switch:02x}"
        device = self.root / f"devices/pci{bridge}/{bridge}:01.0/{address}"
        write(device, numa_node=switch // 2)
        link(self.root / "bus/pci/devices" / address, device)
        return device
