"""What a site declares that a node must have, for faults that no comparison of its cards shows."""

from dataclasses import dataclass

from gpumond.model.settings import number, setting, whole_number


@dataclass(frozen=True)
class Expectations:
    """Zero expects nothing."""

    gpus: int = setting("0", whole_number(0, 1024), "how many GPUs the node must have")
    nvlinks: int = setting("0", whole_number(0, 256), "how many NVLinks each GPU must have up")
    power_limit: float = setting(
        "0", number(0, 5000), "the power limit that each GPU must have, in watts"
    )
    pcie_width: int = setting(
        "0", whole_number(0, 32), "how many lanes each GPU's PCIe link must have"
    )
    ports: int = setting(
        "0", whole_number(0, 1024), "how many InfiniBand or RoCE ports must be active"
    )
