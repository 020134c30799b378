"""Every column of the store, each declared once.

The Arrow schemas, the terminal tables, the report and docs/columns.md all come from here. To add a
measured column, declare it in `_MEASURED` with a `combine`, and have each pass report a value under
its name. Give it a `group` to print it. Older stores read it as null.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import pyarrow as pa

from agents.worker.contract import Fault
from results.output import Record, cell, half_width

TEXT, NUMBER, COUNT, FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()
TIME, TEXTS, NUMBERS = pa.timestamp("us", "UTC"), pa.list_(TEXT), pa.list_(pa.float32())


class Combine(StrEnum):
    """How the values of several passes become the row's one value."""

    MEDIAN = "median"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    SUM = "sum"
    FIRST = "first"
    ALL = "all"  # True if it is true of every pass.
    EXTREME = "extreme"  # The value farthest from zero, with its sign.
    UNION = "union"  # Each pass has a list of words. The row has all of them, joined by commas.

    def of(self, values: Iterable[Any]) -> Any:
        """Combine the values that are not None. Return None if there are none."""
        known = [value for value in values if value is not None]
        return _COMBINERS[self](known) if known else None


_COMBINERS: dict[Combine, Callable[[list[Any]], Any]] = {
    Combine.MEDIAN: statistics.median,
    Combine.MEAN: statistics.fmean,
    Combine.MAX: max,
    Combine.MIN: min,
    Combine.SUM: sum,
    Combine.FIRST: lambda values: values[0],
    Combine.ALL: all,
    Combine.EXTREME: lambda values: max(values, key=abs),
    Combine.UNION: lambda lists: ",".join(sorted(set().union(*lists))) or None,
}


class PassKind(StrEnum):
    """Which of a case's passes report a column: those that time it, meter it or pace it."""

    LATENCY = "latency"
    ENERGY = "energy"
    PACED = "paced"


@dataclass(frozen=True)
class Group:
    """One of the tables that `show` prints for a device. Its title may name `{columns}`."""

    title: str
    details: bool = False  # It is printed only with --details.
    when: Callable[[Record], Any] | None = None  # By default: when a row has any of its columns.

    @cached_property
    def columns(self) -> list[Column]:
        members = (column for column in COLUMNS.values() if column.group is self)
        return sorted(members, key=lambda column: column.position)

    def title_for(self, row: Record) -> str | None:
        """Return the title of the table that lists this row, or None if it has no place in one."""
        if self.when:
            listed = self.when(row)
        else:
            listed = any(row[column.name] is not None for column in self.columns)
        return self.title.format_map(row) if listed else None


@dataclass(frozen=True)
class Column:
    """A column's type and meaning, how it is printed, and how it is made from the passes."""

    name: str
    type: pa.DataType
    heading: str
    meaning: str  # Plain text, in which backticks mark code.
    _: KW_ONLY
    format: str | None = None  # For `str.format`. By default a number has four digits.
    combine: Combine | None = None  # None if the value is not a simple summary of the passes'.
    source: PassKind = PassKind.LATENCY
    group: Group | None = None
    position: int = 99  # Within the group. By default it comes last.
    display: Callable[[Record], str | None] | None = None  # For a cell that needs other columns.

    @property
    def is_number(self) -> bool:
        return self.type in (NUMBER, COUNT)

    def text(self, value: Any) -> str:
        """Write a value of this column for people to read. A missing one is empty."""
        if isinstance(value, bool):
            return "yes" if value else "no"
        return cell(value) if value is None or not self.format else self.format.format(value)

    def cell(self, row: Record) -> str:
        """Write this column's cell of a terminal table."""
        return (self.display(row) or "") if self.display else self.text(row[self.name])


def combine_passes(passes: Sequence[Record], kind: PassKind = PassKind.LATENCY) -> dict[str, Any]:
    """Return the columns that summarize these passes. Paced passes report `paced_x` as `x`."""
    return {
        name: column.combine.of(values.get(name.removeprefix("paced_")) for values in passes)
        for name, column in COLUMNS.items()
        if column.combine and column.source is kind
    }


LATENCY = Group("Latency")  # The main table, which lists every row.
PACED = Group(
    "From arrival to result, at {paced_sources} \N{MULTIPLICATION SIGN} {paced_fps:g} a second, "
    "{paced_arrivals}",
    when=lambda row: row["paced_sources"],
)
CAPACITY = Group(
    "Capacity, with a p99 within {capacity_limit_ms:g} ms",
    when=lambda row: row["capacity_per_s"] is not None,
)
ENERGY = Group("Energy for one inference")
SPREAD = Group("Spread over {builds} builds", when=lambda row: (row["builds"] or 1) > 1)
DRIFT = Group("Drift under load, from a pass's first tenth to its last")
COPIES = Group("Around the inference, in ms", details=True)
STARTUP = Group("In a fresh process", details=True)
SENSORS = Group("While timed", details=True)
EXTRA_GROUPS = (CAPACITY, PACED, ENERGY, SPREAD, DRIFT, COPIES, STARTUP, SENSORS)


def _kept_up(row: Record) -> str:
    return "yes" if row["paced_kept_up"] else f"no, {row['paced_samples_per_s']:.0f}/s"


def _capacity_interval(row: Record) -> str:
    return f"{cell(row['capacity_low_per_s'])} to {cell(row['capacity_high_per_s'])}"


def _by_name(*columns: Column) -> dict[str, Column]:
    return {column.name: column for column in columns}


# fmt: off
_PLANNED = _by_name(
    Column("run_id", TEXT, "run", "The run that the row belongs to."),
    Column("measurement_id", TEXT, "measurement", "Identifies this case in this run."),
    Column("series_id", TEXT, "series", "Identifies this case in any run, whatever the versions."),
    Column("campaign", TEXT, "campaign", "The name of the run's campaign."),
    Column("labels", TEXT, "labels",
           "JSON: the run's labels, with its commit and branch. Selectors can name them."),
    Column("started_at", TIME, "started",
           "When the run began. For an imported row, its log's first time, taken as UTC."),
    Column("trtfleet_version", TEXT, "trtfleet", "The release of trtfleet that wrote the row."),
    Column("export_id", TEXT, "export", "Identifies the row's folder from `export --any-host`."),
    Column("imported_from", TEXT, "imported from", "The trtexec file that the row came from."),
    Column("imported_at", TIME, "imported",
           "When the row was first imported, which gives its place among the store's runs."),
    Column("provenance", TEXT, "provenance",
           "JSON: the files behind an imported row, and what the user said of them."),
    Column("model", TEXT, "model", "The model's name."),
    Column("model_hash", TEXT, "model hash", "A digest of the model's files."),
    Column("settings_hash", TEXT, "settings hash",
           "A digest of the model's settings, samples and other files."),
    Column("device", TEXT, "device", "The device's name, such as `HOST/gpu0`."),
    Column("host", TEXT, "host", "The name of the machine that holds the device."),
    Column("machine_id", TEXT, "machine", "Identifies that machine, whatever its name."),
    Column("kind", TEXT, "kind", "The kind of device: `gpu`, `dla` or `cpu`."),
    Column("family", TEXT, "family",
           "The family of the hardware: `datacenter`, `desktop`, `jetson`, `cpu`, or "
           "`integrated` for another GPU that uses its host's memory."),
    Column("device_model", TEXT, "device model", "The hardware's name. On a Jetson, the module's."),
    Column("device_uuid", TEXT, "UUID", "The GPU's UUID."),
    Column("memory_gb", NUMBER, "memory GB", "The size of the device's memory."),
    Column("compute_capability", TEXT, "compute capability", "The GPU's CUDA compute capability."),
    Column("driver_version", TEXT, "driver", "The driver's version. On a Jetson, the L4T release."),
    Column("jetpack_version", TEXT, "JetPack", "A Jetson's JetPack version."),
    Column("power_mode", TEXT, "power mode",
           "A Jetson's power mode, or a card's power limit, as in `300W`, unless at its default."),
    Column("power_limit_w", NUMBER, "limit W", "The card's power limit."),
    Column("clocks", TEXT, "clocks", "Whether the clocks were `locked` or `dynamic`."),
    Column("concurrency", TEXT, "concurrency",
           "`whole module` if the Jetson's other devices ran at the same time."),
    Column("threads", COUNT, "threads", "The number of threads that a CPU ran."),
    Column("tags", TEXT, "tags", "JSON: the device's tags, which selectors can name."),
    Column("runtime", TEXT, "runtime", "The name of the Python environment that ran the backend."),
    Column("backend", TEXT, "backend", "The inference library: `tensorrt` or `onnxruntime`."),
    Column("backend_version", TEXT, "version",
           "The backend's version, which ends in `-rtx` for TensorRT-RTX."),
    Column("precision", TEXT, "precision", "The precision that was asked for."),
    Column("precision_route", TEXT, "route",
           "How that precision was reached, such as by a converted graph or by builder flags."),
    Column("profile", TEXT, "profile", "The name of the optimization profile."),
    Column("min_shapes", TEXT, "min shapes", "The profile's smallest shapes."),
    Column("opt_shapes", TEXT, "opt shapes", "The shapes that the profile is tuned for."),
    Column("max_shapes", TEXT, "max shapes", "The profile's largest shapes."),
    Column("engine_profiles", COUNT, "profiles", "The number of profiles in the engine."),
    Column("shapes", TEXT, "shapes", "The input shapes that were timed."),
    Column("batch", COUNT, "batch", "The batch size of those shapes, if it is known."),
    Column("dims", TEXT, "dimensions",
           "JSON: the named dimensions of those shapes, which selectors can name."),
    Column("batch_axis", TEXT, "batch axis", "The campaign's `batch_axis`, if it states one."),
    Column("input_values", TEXT, "input values",
           "JSON: the values that were timed of the inputs which steer the model's work."),
    Column("capacity_limit_ms", NUMBER, "limit ms",
           "The p99 limit of a capacity row. The search chooses such a row's `batch`, which is the "
           "server's batch limit, and with it the `shapes` and the profile's range."),
    Column("request_shapes", TEXT, "request",
           "The shapes that a capacity search starts from, whatever batch it chooses."),
    Column("builder", TEXT, "builder", "JSON: the builder's settings."),
    Column("built_with", TEXT, "built with",
           "JSON: what TensorRT's builder was told in the end, for `show --reproduce`: "
           "`weakly_typed`, the `pinned` layers' precisions, and `direct_io`."),
    Column("timing", TEXT, "timing", "JSON: the timing loop's settings."),
    Column("model_files", TEXT, "files",
           "JSON: where the model, engine, plugins, caches and inputs were."),
    Column("command", TEXT, "command", "The trtexec command behind an imported row."),
    Column("status", TEXT, "status",
           "`ok`, `inaccurate`, `skipped` or `failed`. What is still to run is `planned` in a "
           "plan, and `pending` in a run that is under way."),
    Column("reason", TEXT, "reason", "Why the status is not `ok`."),
    Column("notes", TEXT, "notes", "Remarks on the row, joined by semicolons."),
)
_MEASURED = _by_name(
    Column("fault", TEXT, "fault", f"What failed: {', '.join(f'`{name}`' for name in Fault)}."),
    Column("attempt", COUNT, "attempt", "Which attempt at the measurement this is, from 1."),
    Column("finished_at", TIME, "finished", "When the attempt ended."),
    Column("median_ms", NUMBER, "median ms",
           "The compute time of one inference: the geometric mean of the passes' medians.",
           group=LATENCY),
    Column("median_low_ms", NUMBER, "low ms", "The lower end of the median's 95% interval."),
    Column("median_high_ms", NUMBER, "±95%", "The upper end of the median's 95% interval.",
           group=LATENCY, display=lambda row: half_width(row["median_ms"], row["median_high_ms"])),
    Column("mean_ms", NUMBER, "mean ms", "The mean compute time. Each pass weighs the same."),
    Column("min_ms", NUMBER, "min ms", "The shortest compute time in any pass."),
    Column("p90_ms", NUMBER, "p90 ms",
           "The 90th percentile of compute time over all passes, if three samples lie beyond it."),
    Column("p99_ms", NUMBER, "p99 ms",
           "The 99th percentile of compute time over all passes, if three samples lie beyond it.",
           group=LATENCY),
    Column("samples_per_s", NUMBER, "samples/s",
           "Inferences a second, times the batch size. Null if that is not known.",
           group=LATENCY),
    Column("module_samples_per_s", NUMBER, "module samples/s",
           "The sum of `samples_per_s` over the devices of a whole Jetson module."),
    Column("queries_per_s", NUMBER, "queries/s", "Inferences a second.", combine=Combine.MEAN),
    Column("host_median_ms", NUMBER, "host median ms",
           "The median of copies and compute together, which trtexec calls \"Latency\"."),
    Column("host_mean_ms", NUMBER, "host mean ms", "The mean of copies and compute together."),
    Column("h2d_ms", NUMBER, "copy in", "The time to copy the inputs to the device.",
           combine=Combine.MEDIAN, group=COPIES),
    Column("d2h_ms", NUMBER, "copy out", "The time to copy the outputs back to the host.",
           combine=Combine.MEDIAN, group=COPIES),
    Column("enqueue_ms", NUMBER, "enqueue", "The time of the launch call, on the host's clock.",
           combine=Combine.MEDIAN, group=COPIES),
    Column("end_to_end_ms", NUMBER, "end to end",
           "The time of one request from its first copy to its result, on the host's clock.",
           combine=Combine.MEDIAN, group=COPIES),
    Column("first_inference_ms", NUMBER, "first inference ms",
           "The time of a process's first inference at this shape.",
           combine=Combine.MEDIAN, group=STARTUP),
    Column("load_s", NUMBER, "load s", "The time to load the engine in a fresh process.",
           combine=Combine.MEDIAN, group=STARTUP, position=1),
    Column("layers_total_ms", NUMBER, "layers ms", "The sum of the layers' mean times."),
    Column("passes", COUNT, "passes", "The number of processes that timed the case."),
    Column("iterations", COUNT, "iterations", "The number of samples in all passes."),
    Column("stopped_by", TEXT, "stopped by",
           "Why timing ended: `interval` when it reached the asked width, `time limit`, "
           "or `passes` when their number was fixed."),
    Column("repeated_passes", COUNT, "repeated passes",
           "The number of passes that were disturbed, thrown away and measured again."),
    Column("builds", COUNT, "builds",
           "The number of engines behind the row. With several, the interval is over the builds."),
    Column("build_spread_pct", NUMBER, "between builds", "The standard deviation between builds.",
           format="{:.2f}%", group=SPREAD),
    Column("pass_spread_pct", NUMBER, "between passes",
           "The standard deviation between the passes of one build.",
           format="{:.2f}%", group=SPREAD),
    Column("drift_pct", NUMBER, "latency",
           "How much slower a pass's last tenth was than its first, in passes of 10 s or more.",
           format="{:+.1f}%", combine=Combine.EXTREME, group=DRIFT),
    Column("conditions", TEXT, "conditions",
           "What bounded or disturbed the measurement, joined by commas: `enqueue-bound`, "
           "`transfer-bound`, `throttled`, `noisy`, `shared`."),
    Column("cuda_graph", FLAG, "CUDA graph", "Whether the passes replayed a CUDA graph.",
           combine=Combine.ALL),
    Column("build_s", NUMBER, "build s", "The time that the engine's first build took."),
    Column("engine_cached", FLAG, "cached", "Whether this run found the engine in the cache."),
    Column("timing_cache", TEXT, "timing cache",
           "The timing cache that TensorRT's build started from: `none`, `given` by the user, "
           "`reused` if the host's had all of its layers, or `new` if it had to time some."),
    Column("engine_bytes", COUNT, "engine bytes", "The engine's size."),
    Column("engine_hash", TEXT, "engine hash", "A digest of the engine."),
    Column("graph_hash", TEXT, "graph hash", "A digest of the ONNX graph as it was converted."),
    Column("memory_mb", NUMBER, "MiB", "The memory that the loaded engine takes, in MiB.",
           combine=Combine.MAX, group=STARTUP),
    Column("precision_share", NUMBER, "precision share",
           "The share of convolution and matrix layers that ran at the asked precision."),
    Column("kept_nodes", TEXT, "kept nodes",
           "JSON: the nodes that the conversion kept in higher precision, for accuracy."),
    Column("dla_subgraphs", COUNT, "DLA subgraphs", "The number of subgraphs that ran on the DLA."),
    Column("dla_layers", COUNT, "DLA layers", "The number of layers that ran on the DLA."),
    Column("fallback_layers", COUNT, "fallback layers",
           "The number of layers that fell back from the DLA to the GPU."),
    Column("power_w", NUMBER, "W", "The mean power while the case was timed.",
           combine=Combine.MEAN, group=SENSORS),
    Column("temperature_c", NUMBER, "°C", "The highest temperature while the case was timed.",
           format="{:.0f}", combine=Combine.MAX, group=SENSORS, position=3),
    Column("gpu_clock_mhz", NUMBER, "GPU MHz", "The median GPU clock while the case was timed.",
           combine=Combine.MEDIAN, group=SENSORS, position=1),
    Column("memory_clock_mhz", NUMBER, "memory MHz",
           "The median memory clock while the case was timed.",
           combine=Combine.MEDIAN, group=SENSORS, position=2),
    Column("gpu_memory_mb", NUMBER, "GPU MiB",
           "The most GPU memory that all processes used while the case was timed.",
           combine=Combine.MAX),
    Column("throttle_reasons", TEXT, "throttle reasons",
           "NVML's reasons for lowering the clocks, joined by commas.", combine=Combine.UNION),
    Column("overcurrent_events", COUNT, "over-current events",
           "A Jetson's over-current events. Any event means that it throttled.",
           combine=Combine.SUM),
    Column("other_processes", COUNT, "other processes",
           "The most processes that were on the GPU beside ours.", combine=Combine.MAX),
    Column("energy_mj", NUMBER, "mJ", "The energy for one inference of the whole batch.",
           group=ENERGY),
    Column("net_energy_mj", NUMBER, "above idle", "That energy, without the idle power.",
           group=ENERGY),
    Column("load_power_w", NUMBER, "load W", "The mean power while energy was metered.",
           combine=Combine.FIRST, source=PassKind.ENERGY, group=ENERGY),
    Column("idle_power_w", NUMBER, "idle W", "The mean power at rest, with the engine loaded.",
           combine=Combine.FIRST, source=PassKind.ENERGY, group=ENERGY),
    Column("paced_sources", COUNT, "sources",
           "The number of sources of paced requests. `batch` is their batching limit.",
           combine=Combine.FIRST, source=PassKind.PACED),
    Column("paced_fps", NUMBER, "fps", "The requests a second from each source.",
           combine=Combine.FIRST, source=PassKind.PACED),
    Column("paced_arrivals", TEXT, "arrivals",
           "How the sources were spaced in time: `staggered`, `synchronised` or `poisson`.",
           combine=Combine.FIRST, source=PassKind.PACED),
    Column("paced_kept_up", FLAG, "kept up",
           "Whether the queue stayed bounded. If not, the paced latencies are null.",
           combine=Combine.ALL, source=PassKind.PACED, group=PACED, position=5, display=_kept_up),
    Column("paced_median_ms", NUMBER, "median ms",
           "The median time from a request's arrival to its result, with queueing and copies.",
           group=PACED, position=1),
    Column("paced_median_low_ms", NUMBER, "low ms", "The lower end of that median's 95% interval."),
    Column("paced_median_high_ms", NUMBER, "±95%", "The upper end of that median's 95% interval.",
           group=PACED, position=2,
           display=lambda row: half_width(row["paced_median_ms"], row["paced_median_high_ms"])),
    Column("paced_p99_ms", NUMBER, "p99 ms",
           "The 99th percentile of the time from a request's arrival to its result.",
           group=PACED, position=3),
    Column("paced_samples_per_s", NUMBER, "served/s", "The rate at which requests were served.",
           combine=Combine.MEAN, source=PassKind.PACED),
    Column("paced_mean_batch", NUMBER, "batch", "The mean number of requests in a batch.",
           format="{:.1f}", combine=Combine.MEAN, source=PassKind.PACED, group=PACED, position=4),
    Column("paced_power_w", NUMBER, "paced W", "The mean power under the paced load.",
           combine=Combine.MEAN, source=PassKind.PACED),
    Column("capacity_per_s", NUMBER, "requests/s",
           "The highest rate of random arrivals, each of one sample, that was held with a p99 "
           "within the limit. It is 0 if no rate was.", group=CAPACITY, position=1),
    Column("capacity_low_per_s", NUMBER, "low", "The lower end of the capacity's interval."),
    Column("capacity_high_per_s", NUMBER, "interval", "The upper end of the capacity's interval.",
           group=CAPACITY, position=2, display=_capacity_interval),
    Column("capacity_p99_ms", NUMBER, "p99 ms",
           "The 99th percentile from arrival to result, while that rate was held.",
           group=CAPACITY, position=3),
    Column("capacity_streams", COUNT, "streams",
           "The number of batches that the server computes at once.", group=CAPACITY, position=4),
    Column("capacity_batches", TEXT, "batch sizes",
           "The batch sizes that the server pads to, joined by commas."),
    Column("capacity_mean_batch", NUMBER, "mean batch",
           "The mean number of requests in a batch, while that rate was held.",
           format="{:.1f}", group=CAPACITY, position=5),
    Column("capacity_power_w", NUMBER, "W", "The mean power while that rate was held.",
           group=CAPACITY, position=6),
    Column("capacity_memory_mb", NUMBER, "server MiB", "The memory that the server takes, in MiB."),
    Column("capacity_settled", FLAG, "settled",
           "Whether power and temperature were level before that rate was held. Null without "
           "sensors.", group=CAPACITY, position=7),
    Column("capacity_search_s", NUMBER, "search s", "The time that the search took, builds aside."),
    Column("input_data", TEXT, "inputs", "Whether the inputs were `samples` or `generated`."),
    Column("calibration", TEXT, "calibration",
           "What calibrated the model: `samples`, `generated` inputs or a `cache`."),
    Column("accuracy", TEXT, "accuracy",
           "The accuracy check's result: `passed`, `failed`, `not comparable` or `waived`."),
    Column("max_abs_error", NUMBER, "max error",
           "The largest absolute error in any output, against the FP32 reference."),
    Column("rel_error", NUMBER, "relative error",
           "The worst output's relative error, against the FP32 reference."),
    Column("cosine", NUMBER, "cosine",
           "The worst output's cosine similarity to the FP32 reference."),
    Column("top1_agreement", NUMBER, "top-1 agreement",
           "How often the worst output has the same top class as the FP32 reference."),
    Column("nonfinite", COUNT, "non-finite", "The number of NaNs and infinities in all outputs."),
    Column("output_errors", TEXT, "output errors",
           "JSON: those figures for each output, and the errors of its parts."),
    Column("log", TEXT, "log", "The path of the job's log within the store."),
)
COLUMNS: dict[str, Column] = _PLANNED | _MEASURED
MEDIAN_WITH_INTERVAL = ("median_ms", "median_low_ms", "median_high_ms")

_ATTEMPT_KEY = ("measurement_id", "attempt", "finished_at")
_ATTEMPT = [COLUMNS[name] for name in ("run_id", *_ATTEMPT_KEY)]
_SAMPLES = _by_name(
    *_ATTEMPT,
    Column("pass_index", COUNT, "pass", "Which pass this is, from 0."),
    Column("samples_ms", NUMBERS, "samples ms", "The pass's latencies."),
)
_LAYERS = _by_name(
    *_ATTEMPT,
    Column("position", COUNT, "position", "The layer's place in the engine, from 0."),
    Column("name", TEXT, "layer", "The backend's name for the layer, which may fuse many nodes."),
    Column("operator", TEXT, "operator", "The layer's type, as the backend gives it."),
    Column("precision", TEXT, "precision", "The type of the layer's tensors."),
    Column("ran_on", TEXT, "ran on", "Where the layer ran: `gpu`, `dla` or `cpu`."),
    Column("mean_ms", NUMBER, "mean ms", "Its mean time under the profiler, which slows engines."),
    Column("median_ms", NUMBER, "median ms", "Its median time under the profiler."),
    Column("min_ms", NUMBER, "min ms", "Its shortest time under the profiler."),
    Column("max_ms", NUMBER, "max ms", "Its longest time under the profiler."),
    Column("iterations", COUNT, "iterations", "How often the layer was timed."),
    Column("samples_ms", NUMBERS, "samples ms", "The layer's time in each iteration."),
    Column("inspected", TEXT, "inspected", "JSON: what TensorRT's inspector says of the layer."),
)
_NODES = _by_name(
    COLUMNS["run_id"],
    COLUMNS["model_hash"],
    Column("position", COUNT, "position", "The node's place in the graph, from 0."),
    Column("name", TEXT, "node", "The node's name."),
    Column("operator", TEXT, "operator", "The node's ONNX operator."),
    Column("inputs", TEXTS, "inputs", "The names of the tensors that it reads."),
    Column("outputs", TEXTS, "outputs", "The names of the tensors that it writes."),
)
_RENAMES = _by_name(
    COLUMNS["run_id"],
    COLUMNS["model"],
    Column("new_name", TEXT, "new name", "The model that goes on with this one's history."),
    Column("renamed_at", TIME, "renamed", "When `check` was told so."),
)
_BASELINES = _by_name(
    COLUMNS["run_id"],
    COLUMNS["series_id"],
    Column("accepted_at", TIME, "accepted", "When that run became the series' baseline."),
)
# fmt: on


@dataclass(frozen=True)
class StoreTable:
    """One of the store's tables, which is a folder of Parquet files."""

    meaning: str
    columns: Mapping[str, Column]
    key: tuple[str, ...]  # The columns that identify a row.

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: column.type for name, column in self.columns.items()})


# A merge copies them in this order: measurements come last, because they refer to the rest.
TABLES = {
    "plans": StoreTable(
        "A row for each measurement of a run, written before it starts.",
        _PLANNED,
        ("measurement_id",),
    ),
    "nodes": StoreTable(
        "A row for each ONNX node of each model.", _NODES, ("run_id", "model_hash", "position")
    ),
    "samples": StoreTable(
        "A row for each pass, with its raw latencies.", _SAMPLES, (*_ATTEMPT_KEY, "pass_index")
    ),
    "layers": StoreTable(
        "A row for each layer of an engine, where layers were timed.",
        _LAYERS,
        (*_ATTEMPT_KEY, "position"),
    ),
    "baselines": StoreTable(
        "A row for each series whose new level `check` was told to accept.",
        _BASELINES,
        ("run_id", "series_id", "accepted_at"),
    ),
    "renames": StoreTable(
        "A row for each model whose history `check --rename` carried to a new name.",
        _RENAMES,
        ("run_id", "model", "renamed_at"),
    ),
    "rechecks": StoreTable(
        "A row for each suspected regression that `check` measured again.", COLUMNS, _ATTEMPT_KEY
    ),
    "measurements": StoreTable("A row for each attempt at a measurement.", COLUMNS, _ATTEMPT_KEY),
}
