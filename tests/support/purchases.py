"""Made-up rows with all that `procure` reads."""

import json

import pytest

from results.procure import simulation
from tests.support.nights import write
from tests.support.rows import row


@pytest.fixture(autouse=True)
def short_simulations(request, monkeypatch):
    """Simulate a tenth as many requests, in the modules that import this."""
    if "full_simulations" not in request.fixturenames:
        monkeypatch.setattr(simulation, "_REQUESTS", 3000)
        monkeypatch.setattr(simulation, "_TRIAL_REQUESTS", 300)


@pytest.fixture
def full_simulations():
    """Undo `short_simulations`, for a test of the simulation, or of a p99 near its limit."""


def timed(ms, batch=1, streams=1, idle_s=0, spread=1.01, **columns):
    defaults = {
        "host": "a",
        "kind": "gpu",
        "family": "datacenter",
        "device_model": "Card",
        "accuracy": "passed",
        "shapes": f"x:{batch}x4",
        "batch": batch,
        "dims": json.dumps({"batch": batch}),
        "timing": json.dumps({"streams": streams, "idle_s": idle_s}),
        **dict.fromkeys(("median_ms", "mean_ms", "p99_ms"), ms),
        "median_low_ms": ms / spread,
        "median_high_ms": ms * spread,
        "samples_per_s": 1000 * batch * streams / ms,
    }
    return row(None, **defaults | columns)


def on_jetson(ms, name="gpu0", module="Jetson AGX Orin 64GB", **columns):
    kind = name[:3]
    where = {"host": "j", "device": f"j/{name}", "kind": kind, "family": "jetson"}
    model = module if kind == "gpu" else f"{module} {kind.upper()}"
    return timed(ms, **where | {"device_model": model, "power_mode": "MAXN"} | columns)


def whole_module(gpu_ms, dla_ms, **columns):
    together = {"concurrency": "whole module", "module_samples_per_s": 1e3 / gpu_ms + 2e3 / dla_ms}
    times = {"gpu0": gpu_ms, "dla0": dla_ms, "dla1": dla_ms}
    return [on_jetson(ms, name, **together, **columns) for name, ms in times.items()]


def paced(sources, p99, fps=30, arrivals="staggered", kept_up=True, **columns):
    """The columns that a paced load adds to a row."""
    load = {"paced_sources": sources, "paced_fps": fps, "paced_arrivals": arrivals}
    latency = {"paced_p99_ms": p99, "paced_median_ms": p99 and p99 / 2}
    return load | latency | {"paced_kept_up": kept_up} | columns


def capacity(rate, limit_ms, batch=8, **columns):
    """A capacity row, whose interval is 10% on each side. With no rate, it has no times either."""
    planned = {"capacity_limit_ms": limit_ms, "request_shapes": "x:1x4", "dims": "{}"}
    found = {"capacity_per_s": rate, "capacity_p99_ms": limit_ms, "capacity_settled": True}
    if rate is None:
        found = dict.fromkeys(("median_ms", "p99_ms", "samples_per_s"))
    else:
        found |= {"capacity_low_per_s": 0.9 * rate, "capacity_high_per_s": 1.1 * rate}
    named = {"profile": f"capacity {limit_ms}ms", "max_shapes": f"x:{batch}x4"}
    return timed(limit_ms / 3, batch, **planned | found | named | columns)


def stock(*rows):
    """Add to the default store, in one file for each run."""
    write(*rows)
