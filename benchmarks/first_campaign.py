"""The wall time and the medians of a first campaign, against those of an older checkout.

    python benchmarks/export_models.py MODELS resnet50 mobilenetv3 vit bert --random-weights
    python -m benchmarks.first_campaign MODELS --baseline CHECKOUT --keep FOLDER

Each version runs once in fp16, with empty caches, and builds its own engines. If a model's medians
differ by more than 1% and its engines are not the same, the baseline then times ours.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from agents.worker.contract import ENGINE_FILE, StepName
from benchmarks.measuring import verdict
from results.schema import Row

MODELS: dict[str, dict[str, Any]] = {
    "resnet50": {"batch": [1, 8, 64], "height": 224, "width": 224},
    "mobilenetv3": {"batch": [1, 8, 64]},
    "vit": {"batch": [1, 8, 64]},
    "bert": {"batch": [1, 8], "sequence": 128},
}
OURS = Path(__file__).parents[1]
COMMAND = [sys.executable, "-P", "-c", "from harness.cli.main import main; main()"]
WALL_TIME, MEDIANS = 0.5, 0.01

# A model's name and a batch size.
Case = tuple[str, int]


def trtfleet(checkout: Path, caches: Path, *arguments: object) -> tuple[float, list[Row]]:
    """Run that checkout's command, and return its seconds and its rows. Its log passes through."""
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    own = {"TRTFLEET_CACHE": str(caches / "trtfleet"), "CUDA_CACHE_PATH": str(caches / "cuda")}
    command, began = [*COMMAND, *map(str, arguments), "--format", "json"], time.perf_counter()
    done = subprocess.run(
        command, env={**os.environ, **own, "PYTHONPATH": path}, stdout=subprocess.PIPE, check=False
    )
    seconds = time.perf_counter() - began
    if not done.stdout.strip():
        sys.exit(f"`trtfleet {arguments[0]}` of {checkout} ended with status {done.returncode}")
    return seconds, json.loads(done.stdout)


def measure(
    title: str, checkout: Path, caches: Path, campaign: Path, *flags: object
) -> tuple[float, dict[Case, Row]]:
    """Run the campaign into a store beside it. A run that leaves a shape untimed proves nothing."""
    print(f"== {title}", flush=True)
    store = campaign.with_name(f"store-{title.replace(' ', '-')}")
    seconds, rows = trtfleet(checkout, caches, "run", campaign, "--store", store, *flags)
    passes = sum(row["passes"] or 0 for row in rows)
    print(f"{title}: {seconds:.1f} s for {len(rows)} shapes and {passes} passes", flush=True)
    for row in rows:
        if row["median_ms"] is None:
            sys.exit(f"{row['model']} at {row['shapes']} was not timed: {row['reason']}")
    return seconds, {(row["model"], row["batch"]): row for row in rows}


def show_trace(path: Path, wall_s: float) -> None:
    """Print when each track was at work, and on what."""
    events = json.loads(path.read_text())["traceEvents"]
    stages = [event for event in events if event["ph"] == "X"]
    for track in (event for event in events if event["name"] == "process_name"):
        own, spent = [stage for stage in stages if stage["pid"] == track["pid"]], Counter[str]()
        for stage in own:
            spent[stage["name"].split()[0] if stage["cat"] == "prepare" else stage["cat"]] += stage[
                "dur"
            ]
        first, last = own[0]["ts"], max(stage["ts"] + stage["dur"] for stage in own)
        parts = ", ".join(f"{what} {us / 1e6:.1f}" for what, us in spent.items() if us > 5e4)
        print(f"  {track['args']['name']}: {first / 1e6:.1f} to {last / 1e6:.1f} s: {parts}")
    timed_s = sum(stage["dur"] for stage in stages if stage["cat"] == StepName.TIME) / 1e6
    print(f"  timed steps had the device for {timed_s / wall_s:.0%} of the run", flush=True)


def compare(ours: dict[Case, Row], theirs: dict[Case, Row]) -> dict[Case, float]:
    """Print and return the ratio of our median to theirs, at each of their cases."""
    ratios = {case: ours[case]["median_ms"] / row["median_ms"] for case, row in theirs.items()}
    for case, ratio in ratios.items():
        medians = f"{ours[case]['median_ms']:.4f} ms against {theirs[case]['median_ms']:.4f}"
        engines = "the same engine" if same_engine(ours[case], theirs[case]) else "two builds"
        print(f"  {case[0]} at batch {case[1]}: {medians}, {ratio:.4f}, {engines}", flush=True)
    return ratios


def same_engine(ours: Row, theirs: Row) -> bool:
    """A row that was given our engine file has a digest of that file alone."""
    return bool(theirs["profile"] == "prebuilt" or ours["engine_hash"] == theirs["engine_hash"])


def parse_options() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder of the ONNX files")
    parser.add_argument("--baseline", type=Path, required=True, help="a checkout of 55803c7")
    parser.add_argument("--keep", type=Path, required=True, help="gets the stores and the trace")
    parser.add_argument("--device", default="gpu0")
    parser.add_argument("--dims", type=json.loads, default=MODELS, help="other models, as JSON")
    parser.add_argument("--timing", type=json.loads, default={}, help="other timing, as JSON")
    parser.add_argument(
        "--retime-all", action="store_true", help="have the baseline time every engine"
    )
    options = parser.parse_args()
    if not (options.baseline / "harness" / "cli" / "main.py").is_file():
        parser.error(f"{options.baseline} is no checkout of trtfleet")
    return options


def main() -> int:
    options = parse_options()
    baseline, kept = options.baseline.absolute(), options.keep.absolute()
    kept.mkdir(parents=True, exist_ok=True)
    models = {
        name: {"name": name, "path": str(options.models.absolute() / f"{name}.onnx"), "dims": dims}
        for name, dims in options.dims.items()
    }

    def campaign_of(name: str, entries: list[dict[str, Any]]) -> Path:
        settings = {"precisions": ["fp16"], "devices": [f"device=*/{options.device}"]}
        content = {"name": name, "models": entries, "timing": options.timing, **settings}
        (kept / f"{name}.json").write_text(json.dumps(content))
        return kept / f"{name}.json"

    campaign, trace = campaign_of("first", list(models.values())), kept / "trace.json"
    with tempfile.TemporaryDirectory() as name:
        caches = Path(name)
        # Both versions accept the campaign, and neither pays for compiling its Python.
        for checkout in (OURS, baseline):
            trtfleet(checkout, caches / "planning", "plan", campaign)
        ours_s, ours = measure("ours", OURS, caches / "ours", campaign, "--trace", trace)
        show_trace(trace, ours_s)
        theirs_s, theirs = measure("baseline", baseline, caches / "baseline", campaign)
        figure = f"{ours_s:.1f} s against {theirs_s:.1f} s, {ours_s / theirs_s:.3f}"
        quick = verdict(f"wall time, at most {WALL_TIME}", figure, ours_s <= WALL_TIME * theirs_s)
        ratios = compare(ours, theirs)
        engines = {
            case[0]: caches / "ours" / "trtfleet" / "bundles" / row["engine_hash"] / ENGINE_FILE
            for case, row in ours.items()
            if options.retime_all
            or (abs(ratios[case] - 1) > MEDIANS and not same_engine(row, theirs[case]))
        }
        entries = [
            models[m] | {"engine": str(file)} for m, file in engines.items() if file.exists()
        ]
        if entries:
            again = campaign_of("again", entries)
            _, retimed = measure("baseline on our engines", baseline, caches / "baseline", again)
            ratios |= compare(ours, retimed)
    spread = f"{min(ratios.values()):.4f} to {max(ratios.values()):.4f}"
    alike = all(abs(ratio - 1) <= MEDIANS for ratio in ratios.values())
    return int(not (verdict("medians, within 1%", spread, alike) and quick))


if __name__ == "__main__":
    sys.exit(main())
