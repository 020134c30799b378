"""Made-up stores for the report, and ways to read its page without a browser."""

import html
import json
import re
from pathlib import Path

from results.statistics import latency_columns
from tests.support.layers import add_engine, chain, layer
from tests.support.nights import noisy, write
from tests.support.purchases import paced
from tests.support.rows import row

HOSTILE = (
    "<script>window.hacked=1</script>",
    '"><img src=//example.invalid/x onerror="window.hacked=1">',
    '<a href="//example.invalid/">=1+1 a|b [red]</a>',
    "</script><!-- {{7*7}} %{x} &amp;",
)
_SERIES = ("model", "device", "backend", "precision", "profile", "shapes", "concurrency")
_SEARCH = ("model", "device", "runtime", "precision", "profile", "request_shapes")


def timed(ms, batch=1, run=1, **columns):
    own = {"batch": batch, "shapes": f"x:{batch}x4", "accuracy": "passed", "device_model": "Card"}
    figures = latency_columns([[ms * f] for f in (1, 1.001, 0.999)], batch) if ms else {}
    made = row(None, run, **(own | figures | columns))
    return {"series_id": repr([made.get(column) for column in _SERIES])} | made


def everything(path, model="detector", device="a/gpu0", profile="auto", name="/stem/Conv"):
    """Something for each section. The fp16 series of `device` slows by 20% from run 9 of 12."""
    own = {"model": model, "profile": profile, "campaign": model, "model_hash": "h"}
    card = own | {"device": device, "device_model": f"Card {profile}"}
    board = own | {"device": "j/gpu0", "device_model": "Board", "family": "jetson", "power_w": 10.0}
    rows = []
    for run, ms in enumerate(noisy([1.0] * 8 + [1.2] * 4, 0.003, 0), 1):
        driver = "2" if run > 8 else "1"
        rows += [timed(ms, 1, run, precision="fp16", driver_version=driver, **card)]
    rows += [
        timed(4, 8, 12, precision="fp16", h2d_ms=0.75, d2h_ms=0.25, **card, **paced(40, 9)),
        timed(3, 1, 12, **card),
        timed(10, 8, 12, **card),
        timed(0.5, 8, 12, precision="int8", status="inaccurate", reason=name, **card),
        timed(None, 8, 12, precision="fp8", status="failed", reason=name, **card),
        timed(20, 1, 12, precision="fp16", power_mode=profile, **board),
        timed(0.1, 1, 12, **own, device=None, device_model=None, imported_from=name)
        | dict.fromkeys(("median_low_ms", "median_high_ms", "passes", "accuracy")),
    ]
    store = write(*rows, path=path)
    key = {c: rows[11][c] for c in ("run_id", "measurement_id", "attempt", "finished_at")}
    samples = [1.2 + step / 1000 for step in range(-50, 51)]
    store.append("samples", "run12", [key | {"pass_index": 0, "samples_ms": samples}])
    layers = [layer(name, 30.0), layer("/head/MatMul", 10.0)]
    profiled = {**card, "run": 12, "medians": (40.0, 40.1), "shapes": "x:64x4", "batch": 64}
    add_engine(Path(path), layers, chain(name, "/head/MatMul"), **profiled, accuracy="passed")


class Page:
    def __init__(self, path="report.html"):
        self.source = Path(path).read_text()
        self.data = json.loads(re.search('id="data">(.*?)</script>', self.source)[1])

    def text(self, section):
        inner = re.search(f'<section id="{section}">(.*?)</section>', self.source, re.DOTALL)[1]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", inner)).split())

    def front(self):
        return sorted(row["ms"] for row in self.data["rows"] if row["front"])


def searched(rate, batch=8, run=1, limit=20.0, width=0.01, **columns):
    """A capacity row, whose search chose `batch`. Its engine's full batches do 1.2 times `rate`."""
    own = {
        "capacity_limit_ms": limit,
        "request_shapes": "x:1x4",
        "profile": f"capacity {limit:g}ms",
    }
    own |= {"capacity_per_s": rate, "engine_hash": f"up to {batch}", "memory_mb": 100.0 * batch}
    own |= dict.fromkeys(("opt_shapes", "max_shapes"), f"x:{batch}x4")
    if rate is not None:
        own |= {"capacity_low_per_s": rate / (1 + width), "capacity_high_per_s": rate * (1 + width)}
    ms = None if rate is None else 1000 * batch / (1.2 * rate or 10)
    made = timed(ms, batch, run, **(own | columns))
    return made | {"series_id": repr([made.get(key) for key in _SEARCH])}
