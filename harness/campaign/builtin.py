"""The campaign behind `demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.campaign.campaign import Campaign, validate


def demo_campaign(model: Path, devices: list[str] | None) -> Campaign:
    def batches(low: int, opt: int, high: int) -> dict[str, Any]:
        ends = {"min": low, "opt": opt, "max": high}
        return {"images": {end: (size, 3, 64, 64) for end, size in ends.items()}}

    raw = {
        "name": "demo",
        "models": {
            "path": model,
            "profiles": {"small": batches(1, 1, 4), "large": batches(8, 16, 32)},
            "dims": {"batch": [1, 4, 16]},
        },
        "precisions": ["fp32", "fp16"],
        "devices": devices,
        "timing": {"warmup_s": 0.03, "seconds": 0.15, "limit_s": 0, "max_repeats": 0},
    }
    return validate(raw, model.parent, {("devices",): "--devices"})
