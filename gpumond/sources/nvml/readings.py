"""The table of NVML readings. It drives the poll, the metrics and docs/metrics.md."""

from typing import NamedTuple

from gpumond.model.readings import FLOPS, KIB, MIB, STEP, Tier


class Call(NamedTuple):
    """nvmlDeviceGet<function>(handle, *args), and which member of its result to take."""

    tier: Tier
    function: str
    args: tuple[int, ...] = ()
    member: str | int | None = None
    scale: float = 1


class Field(NamedTuple):
    """An entry of nvmlDeviceGetFieldValues."""

    tier: Tier
    id: int
    scale: float = 1
    scope: int = 0


class Gpm(NamedTuple):
    """A metric of GPU performance monitoring, which Hopper and later have."""

    id: int
    scale: float = 0.01
    tier: Tier = Tier.ACTIVITY


Query = Call | Field | Gpm
FABRIC = "GpuFabricInfo"  # its argument is the version of the struct that it fills


class Reading(NamedTuple):
    name: str  # the metric is gpumond_gpu_<name>; the unit suffix sets its valid range
    help: str
    queries: tuple[Query, ...]  # the first that the card supports is used


def _row(name: str, help: str, *queries: Query) -> tuple[str, Reading]:
    return name, Reading(name, help, queries)


_CHEAP, _ACTIVITY, _ENERGY, _HEALTH = Tier
_MEMORY_V2 = 0x02000028  # the version of the struct that reports the driver's reserve apart

# fmt: off
READINGS = dict([
    _row("utilization_ratio", "Share of time in which any kernel ran, be it only to wait.",
         Call(_CHEAP, "UtilizationRates", member="gpu", scale=0.01)),
    _row("memory_activity_ratio", "Share of time in which memory was read or written.",
         Call(_CHEAP, "UtilizationRates", member="memory", scale=0.01)),
    _row("power_watts", "Power draw of the card.",
         Call(_CHEAP, "PowerUsage", scale=0.001)),
    _row("power_limit_watts", "Power limit in force, out-of-band caps included.",
         Call(_CHEAP, "EnforcedPowerLimit", scale=0.001)),
    _row("memory_used_bytes", "Memory in use, without the driver's reserve.",
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "used"),
         Call(_CHEAP, "MemoryInfo", member="used")),
    _row("memory_reserved_bytes", "Memory that the driver keeps for itself.",
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "reserved")),
    _row("memory_total_bytes", "Memory installed.",
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "total"),
         Call(_CHEAP, "MemoryInfo", member="total")),
    _row("sm_clock_hertz", "Clock of the streaming multiprocessors.",
         Call(_CHEAP, "ClockInfo", (1,), scale=1e6)),
    _row("memory_clock_hertz", "Clock of the memory.",
         Call(_CHEAP, "ClockInfo", (2,), scale=1e6)),
    _row("clock_reasons", "NVML's bit mask of the reasons that hold the clocks down.",
         Call(_CHEAP, "CurrentClocksEventReasons"),
         Call(_CHEAP, "CurrentClocksThrottleReasons")),
    _row("temperature_celsius", "Temperature of the GPU die.",
         Call(_CHEAP, "Temperature", (0,)),
         Call(_CHEAP, "TemperatureV", (0,))),

    _row("memory_temperature_celsius", "Temperature of the memory.",
         Field(_ACTIVITY, 82)),
    _row("encoder_utilization_ratio", "Share of time in which the video encoder ran.",
         Call(_ACTIVITY, "EncoderUtilization", member=0, scale=0.01)),
    _row("decoder_utilization_ratio", "Share of time in which the video decoder ran.",
         Call(_ACTIVITY, "DecoderUtilization", member=0, scale=0.01)),
    _row("graphics_activity_ratio", "Share of time in which the compute engine was active.",
         Gpm(1)),
    _row("sm_activity_ratio", "Share of the streaming multiprocessors that were active.",
         Gpm(2)),
    _row("sm_occupancy_ratio", "Share of the warp slots that were filled.",
         Gpm(3)),
    _row("tensor_activity_ratio", "Share of time in which tensor cores were active.",
         Gpm(5)),
    _row("fp32_activity_ratio", "Share of time in which the FP32 units were active.",
         Gpm(12)),
    _row("dram_activity_ratio", "Share of the memory bandwidth that was used.",
         Gpm(10)),
    # Without GPM there is only a call that blocks for 20 ms, so it is made rarely.
    _row("pcie_transmit_bytes_per_second", "PCIe traffic from the GPU.",
         Gpm(20, scale=MIB), Call(_HEALTH, "PcieThroughput", (0,), scale=KIB)),
    _row("pcie_receive_bytes_per_second", "PCIe traffic to the GPU.",
         Gpm(21, scale=MIB), Call(_HEALTH, "PcieThroughput", (1,), scale=KIB)),

    _row("energy_joules_total", "Energy used since the driver was loaded.",
         Call(_ENERGY, "TotalEnergyConsumption", scale=0.001)),

    _row("power_default_limit_watts", "Power limit that the card has unless it is changed.",
         Call(_HEALTH, "PowerManagementDefaultLimit", scale=0.001)),
    _row("fan_speed_ratio", "Intended fan speed, as a share of the nominal maximum.",
         Call(_HEALTH, "FanSpeed", scale=0.01)),
    _row("pcie_link_generation", "Current PCIe generation; an idle card lowers it.",
         Call(_HEALTH, "CurrPcieLinkGeneration")),
    _row("pcie_link_max_generation", "Highest PCIe generation that both GPU and slot can do.",
         Call(_HEALTH, "MaxPcieLinkGeneration")),
    _row("pcie_gpu_max_generation", "Highest PCIe generation that the GPU itself can do.",
         Call(_HEALTH, "GpuMaxPcieLinkGeneration")),
    _row("pcie_link_lanes", "Current width of the PCIe link.",
         Call(_HEALTH, "CurrPcieLinkWidth")),
    _row("pcie_link_max_lanes", "Greatest width of the PCIe link in this slot.",
         Call(_HEALTH, "MaxPcieLinkWidth")),
    _row("pcie_replays_total", "PCIe packets that had to be sent again.",
         Field(_HEALTH, 94), Call(_HEALTH, "PcieReplayCounter")),
    _row("ecc_corrected_errors_total", "Corrected ECC errors since the driver was loaded.",
         Field(_HEALTH, 3), Call(_HEALTH, "TotalEccErrors", (0, 0))),
    _row("ecc_uncorrected_errors_total", "Uncorrected ECC errors since the driver was loaded.",
         Field(_HEALTH, 4), Call(_HEALTH, "TotalEccErrors", (1, 0))),
    _row("ecc_lifetime_uncorrected_errors_total", "Uncorrected ECC errors in the card's life.",
         Field(_HEALTH, 6), Call(_HEALTH, "TotalEccErrors", (1, 1))),
    _row("remapped_correctable_rows_total", "Memory rows remapped after correctable errors.",
         Field(_HEALTH, 142), Call(_HEALTH, "RemappedRows", member=0)),
    _row("remapped_uncorrectable_rows_total", "Memory rows remapped after uncorrectable errors.",
         Field(_HEALTH, 143), Call(_HEALTH, "RemappedRows", member=1)),
    _row("row_remap_pending", "1 if a row remap waits for a GPU reset.",
         Field(_HEALTH, 144), Call(_HEALTH, "RemappedRows", member=2)),
    _row("row_remap_failed", "1 if a row remap has ever failed.",
         Field(_HEALTH, 145), Call(_HEALTH, "RemappedRows", member=3)),
    _row("page_retirement_pending", "1 if a retired page waits for a reboot (before Ampere).",
         Field(_HEALTH, 31)),
    _row("recovery_action", "The driver's advice: 0 none, 1 reset, 2 reboot, 3 and 4 drain, "
         "5 recover the IMEX domain, 6 reset the bus, 7 reboot the system.",
         Field(_HEALTH, 230)),
    _row("fabric_state", "Joining the NVSwitch fabric: 1 not started, 2 in progress, 3 completed.",
         Call(_HEALTH, FABRIC, (2,), "state"), Call(_HEALTH, FABRIC, (1,), "state")),
    _row("fabric_status", "NVML's return code once the fabric is completed; 0 is success.",
         Call(_HEALTH, FABRIC, (2,), "status"), Call(_HEALTH, FABRIC, (1,), "status")),
    _row("fabric_health_mask", "NVML's bit fields for the health of the fabric.",
         Call(_HEALTH, FABRIC, (2,), "health_mask")),
])
# fmt: on

# The help of the metrics that are worked out from NVML's answers.
DERIVED = {
    STEP: "Period at which the GPU's work repeats, which may be a micro-batch; absent if unclear.",
    FLOPS: "Share of the card's peak tensor throughput in use.",
}

# The readings that NVML also gives for each MIG instance.
MIG_READINGS = (
    "memory_used_bytes",
    "memory_total_bytes",
    "graphics_activity_ratio",
    "sm_activity_ratio",
    "tensor_activity_ratio",
    "dram_activity_ratio",
)
