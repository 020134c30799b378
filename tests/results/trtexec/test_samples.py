"""The parsers against real logs, which are kept outside the repository."""

import json
import os
from pathlib import Path

import pytest

from results.trtexec.pairing import pair
from results.trtexec.rows import imported
from results.trtexec.sources import read_paths

ROOT = Path(__file__).parents[3]
SAMPLES = Path(os.environ.get("TRTFLEET_TEST_SAMPLES") or ROOT.parent / "shared" / "samples")
PRECISION_FLAGS = {"fp16", "bf16", "int8", "fp8", "int4", "best", "noTF32", "stronglyTyped"}
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="there is no folder of samples")


def values(bundle):
    log, row = bundle.log, imported(bundle, "", "", {}).row
    return {
        "tensorrt_version": row["backend_version"],
        "device_name": row["device_model"],
        "passed": log.passed,
        "precision_flags": sorted(PRECISION_FLAGS & log.flags.keys()),
        "precision_line": log.fields.get("Precision"),
        "dla_core": log.dla_core,
        "input_shapes": {name: list(shape) for name, shape in log.inputs.items()} or None,
        "throughput_qps": row.get("queries_per_s"),
        "latency_mean_ms": row.get("host_mean_ms"),
        "latency_median_ms": row.get("host_median_ms"),
        "gpu_compute_mean_ms": row.get("mean_ms"),
        "gpu_compute_median_ms": row.get("median_ms"),
    }


def test_each_log_gives_the_expected_values():
    expected = json.loads((SAMPLES / "expected.json").read_text())["trtexec-logs"]
    assert expected
    for name, runs in expected.items():
        found = [values(each) for each in pair(read_paths([SAMPLES / "trtexec-logs" / name]).parts)]
        assert found == (runs if isinstance(runs, list) else [runs]), name


def test_each_export_gives_times_or_layers():
    found = read_paths([SAMPLES / "trtexec-json"])
    assert found.parts and not found.problems and not found.passed_over
    for bundle in pair(found.parts):
        made = imported(bundle, "", "", {})
        assert made.layers or made.row["median_ms"], bundle.lead.path
