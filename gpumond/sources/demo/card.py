"""A simulated H200. Its power and activity follow what we measured on a real one."""

import random

from gpumond.model.gpu import Card, Link, MigInstance, Process, Values
from gpumond.model.poll import TierResult
from gpumond.model.readings import (
    MAX_CLOCK,
    MIB,
    PEAK_POWER,
    PLATEAU_POWER,
    SAMPLED_PEAK,
    SAMPLED_POWER,
    STEP,
    TROUGH_POWER,
    ClockReason,
    Tier,
)
from gpumond.sources.demo.scenarios import Role
from gpumond.sources.nvml.readings import MIG_READINGS

GIB = 1024 * MIB
LINKS = 18
UNUSED_WATTS, LOADED_WATTS, SPINNING_WATTS, WORKING_WATTS = 79, 124, 132, 580
STEP_SECONDS = 0.24  # of work in each step
LINK_BYTES_PER_SECOND = 4e9  # while it works


class DemoCard:
    def __init__(
        self,
        card: Card,
        processes: tuple[Process, ...],
        instances: tuple[MigInstance, ...],
        now: float,
    ) -> None:
        self.card, self.instances, self._processes = card, instances, processes
        self._random = random.Random(card.uuid)
        self._bias = self._random.uniform(0.97, 1.03)
        self._time, self._joules, self._link_bytes, self._link_errors = now, 0.0, 0.0, 0.0

    def read(self, tier: Tier, role: Role, now: float) -> TierResult:
        seconds, self._time = now - self._time, now
        self._joules += self._watts(role) * seconds
        self._link_bytes += LINK_BYTES_PER_SECOND * role.works * seconds
        self._link_errors += 5 * seconds * (role.trouble == "link")
        processes = None
        links: tuple[Link, ...] = ()
        if tier == Tier.CHEAP:
            values = self._cheap(role)
        elif tier == Tier.ACTIVITY:
            values, processes, links = self._activity(role), self._processes, self._traffic()
        elif tier == Tier.ENERGY:
            values = {"energy_joules_total": round(self._joules, 3)}
        else:
            values, links = self._health(role), self._links(role)
        if not self.instances:
            return TierResult(self.card.key, tier, values, processes=processes, links=links)
        own = {
            name: value / len(self.instances) if name.endswith("_bytes") else value
            for name, value in values.items()
            if name in MIG_READINGS
        }
        return TierResult(
            self.card.key,
            tier,
            {name: value for name, value in values.items() if not name.endswith("_ratio")},
            processes=processes,
            instances=tuple(instance._replace(values=own) for instance in self.instances),
        )

    def _watts(self, role: Role) -> float:
        if not self._processes:
            return UNUSED_WATTS * self._bias
        work = role.works * (WORKING_WATTS - LOADED_WATTS) * (0.6 if role.trouble == "hot" else 1)
        return (LOADED_WATTS + work + role.spins * (SPINNING_WATTS - LOADED_WATTS)) * self._bias

    def _cheap(self, role: Role) -> Values:
        busy, hot = role.works + role.spins, role.trouble == "hot"
        # One sample of a GPU that stalls lies anywhere between 0 and 100.
        swing = min(busy, 1 - busy) * self._random.uniform(-1, 1)
        watts = self._watts(role) * self._random.uniform(0.98, 1.02)
        reasons = ClockReason.SOFTWARE_THERMAL if hot else ClockReason.IDLE * (not self._processes)
        return {
            "utilization_ratio": round(busy + swing, 2),
            "memory_activity_ratio": round(0.56 * role.works * self._random.uniform(0.9, 1.1), 2),
            "power_watts": round(watts, 3),
            "power_limit_watts": 700,
            "power_default_limit_watts": 700,
            "memory_used_bytes": sum(process.memory_bytes or 0 for process in self._processes),
            "memory_reserved_bytes": 615 * MIB,
            "memory_total_bytes": 143771 * MIB,
            "sm_clock_hertz": 1e6 * (1005 if hot else 1980 if self._processes else 345),
            "memory_clock_hertz": 3201e6,
            "clock_reasons": int(reasons),
            "temperature_celsius": 88 if hot else round(30 + watts / 16),
            **({} if self.instances or not busy else self._samples(role)),
        }

    def _samples(self, role: Role) -> Values:
        mean, floor = round(self._watts(role), 1), round(self._watts(Role(spins=1)), 1)
        plateau = round(self._watts(role._replace(works=1, spins=0)), 1) if role.works else floor
        values = {
            SAMPLED_POWER: mean,
            SAMPLED_PEAK: plateau,
            TROUGH_POWER: floor if role.works < 0.9 else round(0.8 * plateau, 1),
            PLATEAU_POWER: plateau,
            PEAK_POWER: round(1.02 * plateau, 1),
        }
        return values | {STEP: round(STEP_SECONDS / role.works, 3)} if role.works else values

    def _activity(self, role: Role) -> Values:
        return {
            "memory_temperature_celsius": round(34 + self._watts(role) / 16),
            "encoder_utilization_ratio": 0,
            "decoder_utilization_ratio": 0,
            "graphics_activity_ratio": round(role.works + role.spins, 3),
            "sm_activity_ratio": round(0.9 * role.works + 0.18 * role.spins, 3),
            "sm_occupancy_ratio": round(0.4 * role.works + 0.05 * role.spins, 3),
            "tensor_activity_ratio": round(0.3 * role.works, 3),
            MAX_CLOCK: 1980e6,
            "fp32_activity_ratio": round(0.02 * role.works, 3),
            "dram_activity_ratio": round(0.4 * role.works, 3),
            "pcie_transmit_bytes_per_second": round(20 * MIB * role.works),
            "pcie_receive_bytes_per_second": round(150 * MIB * role.works),
        }

    def _health(self, role: Role) -> Values:
        errors = int(role.trouble == "xid")
        return {
            "pcie_link_generation": 5,
            "pcie_link_lanes": 16,
            "pcie_link_max_lanes": 16,
            "pcie_replays_total": 0,
            "ecc_corrected_errors_total": 0,
            "ecc_uncorrected_errors_total": errors,
            "ecc_lifetime_uncorrected_errors_total": errors,
            "remapped_correctable_rows_total": 0,
            "remapped_uncorrectable_rows_total": errors,
            "row_remap_pending": errors,
            "row_remap_failed": 0,
            "recovery_action": errors,
        }

    def _traffic(self) -> tuple[Link, ...]:
        counts = {
            f"{way}{kind}_bytes_total": round(self._link_bytes * overhead)
            for way in ("transmit", "receive")
            for kind, overhead in (("", 1), ("_raw", 1.2))
        }
        return tuple(Link(number, traffic=counts) for number in range(LINKS))

    def _links(self, role: Role) -> tuple[Link, ...]:
        return tuple(
            Link(
                number,
                "down" if role.trouble == "link" and number == 3 else "up",
                26.562e9,
                "4.0",
                "switch",
                f"00000000:{5 + number % 4:02X}:00.0",
                self.card.index * 5 + number // 4,
                {"peer_access": True, "peer_atomics": True, "valid": True},
                errors={
                    "replay": 0,
                    "recovery": 0,
                    "crc": round(self._link_errors) * (number == 3),
                },
            )
            for number in range(LINKS)
        )
