"""What a Jetson's sensors say at one moment, whether sysfs or tegrastats read them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

# Rails that lie side by side, and the rails that are already counted inside one of them.
_SUMS = (
    (("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"), ("VDDQ_VDD2_1V8AO",)),  # AGX Orin
    (("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"), ()),  # AGX Xavier
    (("VIN",), ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")),  # Thor
)
# The module's own input, which feeds every other rail: NX modules, Orin Nano and TX2; Nano.
_INPUTS = ("VDD_IN", "POM_5V_IN")
_NOT_CONNECTED = "NC"
_COLDEST_C, _HOTTEST_C = -40, 150  # A zone that is off says -256, or -40.


@dataclass(frozen=True)
class Reading:
    rails_mw: dict[str, float] = field(default_factory=dict)
    zones_c: dict[str, float] = field(default_factory=dict)
    gpu_clock_mhz: float | None = None
    gpu_load_pct: int | None = None
    ram_used_mb: int | None = None

    @property
    def power_w(self) -> float | None:
        total = sum(self.rails_mw[name] for name in rails_of_total(self.rails_mw))
        return total / 1000 if total > 0 else None

    @property
    def gpu_c(self) -> float | None:
        return _hottest({name: c for name, c in self.zones_c.items() if is_gpu_zone(name)})

    @property
    def hottest_c(self) -> float | None:
        return _hottest(self.zones_c)


def rails_of_total(names: Collection[str]) -> tuple[str, ...]:
    """The rails that add up to the module's power; none, unless we know how these nest."""
    present = set(names) - {_NOT_CONNECTED}
    for summed, inside in _SUMS:
        if present >= set(summed):
            return summed if present <= {*summed, *inside} else ()
    return next(((name,) for name in _INPUTS if name in present), ())


def is_gpu_zone(name: str) -> bool:
    return name.lower().startswith("gpu")


def _hottest(zones_c: Mapping[str, float]) -> float | None:
    # The PMIC's zone is a constant, 50 or 100, and often the highest.
    real = [c for name, c in zones_c.items() if not name.lower().startswith("pmic")]
    return max((c for c in real if _COLDEST_C < c < _HOTTEST_C), default=None)
