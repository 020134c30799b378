"""What a reader has to know about an imported row before trusting its numbers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from results.schema import Row
from results.trtexec import settings
from results.trtexec.log import Log
from results.trtexec.outcome import causes
from results.trtexec.pairing import Bundle, timed_queries


def notes_of(bundle: Bundle, row: Row, stated: Row, given: Mapping[str, str]) -> Iterator[str]:
    """`stated` is the row as the files alone have it, and `given` is what the user said."""
    if given.get("device_model") not in (None, row.get("device_model")):
        yield f"--device-model was not applied, since the log says {stated['device_model']}"
    if stated.get("precision") not in (None, "as-is", row.get("precision")):
        yield f"the precision was given at import, and the log says {stated['precision']}"
    if row["status"] == "ok" and row.get("median_ms") is None:
        if row["layers_total_ms"] is None:
            yield "there is no GPU compute time here, so no median"
        else:
            total = f"{row['layers_total_ms']:.4g}"
            yield f"layer times only: they sum to {total} ms, which is not a latency"
    if bundle.log:
        yield from _of_dla(bundle.log, row)
        if row["status"] == "ok":
            yield from _of_timing(bundle.log, row)
    elif (times := bundle.times) and (left := len(times.queries) - len(timed_queries(times, None))):
        yield f"{left} queries in the first 200 ms, trtexec's default warm-up, are left out"


def _of_dla(log: Log, row: Row) -> Iterator[str]:
    if log.dla_core is None or row["status"] == "failed":
        return
    if row.get("dla_subgraphs") == 0:
        yield f"DLA core {log.dla_core} was asked for, but every layer ran on the GPU"
    elif row.get("dla_subgraphs"):
        return
    elif log.engine:
        yield "the log does not show how much of the loaded engine runs on the DLA"
    elif "allowGPUFallback" in log.flags or not log.command:
        some = log.find(r"device type to GPU|falling back to GPU")
        fact = "some layers fell back" if some else "layers were free to fall back"
        yield f"{fact} to the GPU, and only a --verbose log shows how many stayed on the DLA"


def _of_timing(log: Log, row: Row) -> Iterator[str]:
    timing = json.loads(row["timing"] or "{}")
    if log.passed is None:
        yield "the log has no closing PASSED line"
    if errors := causes(log.lines):
        yield f"the log holds an error: {errors[0]}"
    if row.get("median_ms") is None:
        return
    if timing.get("profiler"):
        yield "timed with the profiler on, which slows every layer (see --separateProfileRun)"
    if settings.capture_failed(log):
        yield "CUDA graph capture failed, so it timed plain launches"
    if (streams := timing.get("streams", 1)) > 1:
        yield f"{streams} streams shared the device: the latency is of one, and samples/s of all"
    if (weight := settings.query_weight(log)) > 1:
        if settings.implicit_batch(log):
            yield "with --batch, trtexec's queries/s counts samples"
        else:
            yield f"trtexec multiplied queries/s by --batch={weight}, which the engine may ignore"
    if log.find(r"Throughput may be bound by Enqueue Time"):
        yield "launching took about as long as computing, so this may measure the host"
    if unstable := log.find(r"compute time is unstable, with coefficient of variance = ([\d.]+%)"):
        yield f"unstable: the times vary by {unstable[1]} of their mean"
