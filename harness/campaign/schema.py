"""The keys of a campaign file, with their types, defaults and descriptions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from agents.worker.settings import MONTH_S, BuilderOptions
from harness.campaign.fields import (
    PROFILE_MODES,
    Backend,
    Clocks,
    Commas,
    Coverage,
    Engines,
    InputValue,
    IoFormats,
    Limit,
    OneOrMany,
    Precision,
    RouteChoice,
    Section,
    SelectorText,
    Shape,
    Shapes,
    section_of,
)
from harness.campaign.timing import Paced, Timing, check_together
from results.errors import InputError, Location, unknown

_SOME = Field(min_length=1)
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
Text = Annotated[str, _SOME]
Words = Annotated[list[str], OneOrMany]
Dims = dict[str, Annotated[list[NonNegativeInt], Commas, _SOME]]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=MONTH_S)]


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def is_engine_file(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).suffix.lower() in _ENGINE_SUFFIXES


class Bounds(Section):
    """One input's range in a profile. A bare shape stands for all three."""

    min: Shape = Field(description="The smallest shape.")
    opt: Shape = Field(description="The shape that the builder optimizes for.")
    max: Shape = Field(description="The largest shape.")

    @model_validator(mode="before")
    @classmethod
    def _exact(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else dict.fromkeys(("min", "opt", "max"), given)


class Values(Section):
    """The content of one input, given in one of three ways."""

    range: tuple[float, float] | None = _key(None, "Random numbers from LOW to HIGH, inclusive.")
    value: Annotated[list[InputValue], OneOrMany, _SOME] | None = _key(
        None, "The values themselves."
    )
    file: Text | None = _key(None, "A raw file of the values at a timed shape.")

    @model_validator(mode="after")
    def _one(self) -> Self:
        if [self.range, self.value, self.file].count(None) != 2:
            raise ValueError("give either `range: [LOW, HIGH]`, `value` or `file`")
        if self.range and self.range[0] > self.range[1]:
            raise ValueError("the range's first number is above its second; swap them")
        return self


class Timeouts(Section):
    """How long a run waits, in seconds."""

    build_s: Seconds = _key(7200, "For a build or a conversion.")
    step_s: Seconds = _key(900, "For an accuracy check or a pass, beyond its planned time.")
    rejoin_s: Seconds = _key(300, "For a host that has left the cluster to come back.")


if TYPE_CHECKING:  # mypy cannot follow a class that is made at run time.

    class _BuilderKeys(Section, BuilderOptions): ...  # type: ignore[misc]

else:
    _BuilderKeys = section_of(BuilderOptions, {}, input_formats=IoFormats, output_formats=IoFormats)


class BuilderSettings(_BuilderKeys):  # type: ignore[misc]
    """Options for TensorRT's builder. One that a version lacks gives a `skipped` row."""

    @model_validator(mode="after")
    def _dla_pools(self) -> Self:
        for pool, megabytes in self.memory_pools_mb.items():
            size = int(megabytes * 2**20)
            if pool.startswith("dla") and (size < 4096 or size & (size - 1)):
                raise InputError(
                    f"{pool} has to be a power of two, and 4 KiB or more, as in 0.5, 1 or 512",
                    ("memory_pools_mb", pool),
                )
        return self


class Requirements(Section):
    """The state that a Jetson has to be in. trtfleet never changes it."""

    power_mode: Annotated[list[str], Commas, _SOME] | None = _key(
        None, "The power modes that will do, with `*` as a wildcard."
    )
    clocks: Clocks | None = _key(None, "Whether its clocks have to be locked or dynamic.")


class ToleranceSettings(Section):
    """The tolerances of the accuracy check. Those left out depend on the precision."""

    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = _key(
        None, "The lowest cosine similarity to the reference."
    )
    max_rel_error: NonNegativeFloat | None = _key(
        None, "The largest norm of the difference, over the norm of the reference."
    )
    max_abs_error: NonNegativeFloat | None = _key(None, "The largest error in any one value.")
    min_top1: Share | None = _key(None, "The lowest share of rows whose top class agrees.")
    min_agreement: Share | None = _key(
        None, "The lowest share of equal values in an integer or bool output."
    )


class OutputLimits(ToleranceSettings):
    """The tolerances for one output."""

    ignore: bool = _key(False, "Leave this output out of the check.")


class Accuracy(ToleranceSettings):
    """The accuracy check. An output's limit wins, then a precision's, then the general one."""

    precisions: dict[Precision, ToleranceSettings] = _key(
        {}, "ToleranceSettings for one precision."
    )
    outputs: dict[str, OutputLimits] = _key(
        {}, "ToleranceSettings by an output's name or `*` pattern."
    )
    waive: Text | None = _key(None, "Skip the check for this reason, which each row records.")

    @model_validator(mode="after")
    def _reasoned(self) -> Self:
        if self.waive and self.waive.lower() in ("true", "false", "yes", "no", "on", "off"):
            raise InputError("give the reason for waiving the check, which rows record", ("waive",))
        return self


class Calibration(Section):
    """The data that sets the scales of a quantized model."""

    samples: Words = _key([], "Files, folders or globs; by default, some of the model's `samples`.")
    cache: str | None = _key(None, "A calibration cache, for TensorRT 8 and 10.")


class Exclusion(Section):
    """A rule that skips some measurements."""

    where: SelectorText = Field(description="A selector for the rows to skip.")
    reason: Text = _key("excluded by the campaign", "The reason that those rows give.")


class Settings(Section):
    """What a campaign sets for all its models, and a model may set for itself."""

    precisions: Annotated[list[Precision], Commas, _SOME] | None = _key(
        None, "The precisions to measure; by default `fp32`, or `as-is` for a file in another."
    )
    backends: Annotated[list[Backend], Commas, _SOME] | None = _key(
        None, "The backends to measure; by default the best that each device has."
    )
    runtimes: Annotated[list[str], Commas, _SOME] | None = _key(
        None, "Names or `*` patterns of runtimes; by default each host's first that can serve."
    )
    devices: Annotated[list[SelectorText], OneOrMany, _SOME] | None = _key(
        None, "Selectors, of which any may match; by default every accelerator, or else the CPU."
    )
    coverage: Coverage = _key(
        "every-device", "`one-per-model` shares the work among devices of one model."
    )
    exclude: Annotated[list[Exclusion], OneOrMany] = _key(
        [], "Rules for measurements to skip; a model's add to the campaign's."
    )
    engines: Engines = _key(
        "per-profile", "`multi-profile` puts all of a model's profiles in one engine."
    )
    route: RouteChoice = _key(
        "auto", "`graph` converts the graph even where TensorRT has precision flags."
    )
    modelopt: Text | None = _key(
        None, "A Python with NVIDIA Model Optimizer, which then converts to int8 and fp8."
    )
    builder: BuilderSettings = _key(BuilderSettings(), "Options for TensorRT's builder.")
    timing: Timing = _key(Timing(), "How each shape is timed.")
    timeouts: Timeouts = _key(Timeouts(), "How long to wait for a step or a host.")
    accuracy: Accuracy = _key(Accuracy(), "The tolerances of the accuracy check.")
    require: Requirements = _key(Requirements(), "The state that a Jetson has to be in.")
    whole_module: bool = _key(False, "Also time a Jetson's GPU and DLA cores running at once.")
    build_only: bool = _key(False, "Record each engine's size and build time, and time nothing.")
    rebuilds: Annotated[int, Field(ge=1, le=100)] = _key(
        1, "How many times each engine is built; with more than one, no cache is used."
    )
    energy: bool = _key(False, "Measure the energy of an inference too.")
    paced: Paced = _key(Paced(), "A load of requests under which to measure latency too.")
    capacity: Limit | None = _key(
        None, "A p99 limit, as in `20ms`: find the highest rate within it, at any batch size."
    )
    layers: bool = _key(False, "Time each layer too, in a pass of its own.")
    notes: Words = _key([], "Text to keep in each row's `notes`.")
    seed: NonNegativeInt = _key(0, "The seed of generated inputs.")


class ModelSpec(Settings):
    """One model of a campaign. A path alone stands for a model with no settings of its own."""

    path: Text | None = _key(None, "The ONNX file, or a folder or glob, relative to the campaign.")
    engine: Text | None = _key(None, "A prebuilt engine to time.")
    name: Text = Field(
        description="What rows call the model; by default its file's or folder's name."
    )
    profiles: dict[str, dict[str, Bounds]] = _key(
        {}, "`auto` for one range over all shapes, `per-shape`, or named ranges by input."
    )
    per_shape: bool = _key(False, "The same as `profiles: per-shape`.")
    shapes: Annotated[list[Shapes], OneOrMany] = _key(
        [], "Sets of shapes to time, as in `{ids: 1x128}` or `ids:1x128,mask:1x128`."
    )
    dims: Dims = _key({}, "Sizes by the name of a dimension; every combination is timed.")
    batch_sizes: Annotated[list[PositiveInt], Commas] = _key(
        [], "Sizes of the batch dimension, whatever it is called."
    )
    batch_axis: NonNegativeInt | Literal["none"] | None = _key(
        None, "The first input's axis that holds the batch, or `none`; by default it is detected."
    )
    samples: Words = _key([], "Files, folders or globs of real inputs.")
    max_samples: PositiveInt = _key(
        32, "How many samples are kept, spread over all that are given."
    )
    inputs: dict[str, Values] = _key({}, "What to generate for each input that is named.")
    shape_inputs: Words = _key([], "Inputs to treat as shape tensors, besides those detected.")
    files: dict[Precision, str] = _key({}, "Your own ONNX file for a precision.")
    keep_fp32: Words = _key([], "Nodes to keep in fp32, by name, `*` pattern or `op:TYPE`.")
    keep_unquantized: Words = _key([], "Nodes not to quantize, by name, `*` pattern or `op:TYPE`.")
    calibration: Calibration = _key(Calibration(), "The data that sets the quantization's scales.")
    plugins: Words = _key([], "TensorRT plugin libraries to load.")

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, given: Any) -> Any:
        given = {"path": given} if isinstance(given, str | Path) else given
        if not isinstance(given, dict):
            return given
        given = dict(given)
        if is_engine_file(given.get("path")) and not given.get("engine"):
            given["engine"] = given.pop("path")
        named = [key for key in ("path", "engine") if given.get(key) is not None]
        if not named and given.keys() <= cls.model_fields.keys():
            raise InputError("'path' is missing")
        for key in named:
            if isinstance(given[key], str | Path):
                given[key] = str(given[key])
                given["name"] = given.get("name") or Path(given[key]).stem
        if isinstance(mode := given.get("profiles"), str):
            if mode.lower() not in PROFILE_MODES:
                raise InputError(unknown("kind of profiles", mode, PROFILE_MODES), ("profiles",))
            given |= {"profiles": {}, "per_shape": mode.lower() == "per-shape"}
        return given


def _check_capacity(model: ModelSpec) -> None:
    timing = model.timing
    conflicts: dict[Location, object] = {
        ("paced",): model.paced.pace(),
        ("timing", "streams"): timing.streams > 1,
        ("timing", "cold_l2"): timing.cold_l2,
        ("timing", "idle_s"): timing.idle_s,
        ("rebuilds",): model.rebuilds > 1,
        ("build_only",): model.build_only,
        ("whole_module",): model.whole_module,
    }
    for at, given in conflicts.items():
        if given and model.capacity:
            raise InputError(
                "a capacity search chooses its own load, streams and builds, so it does not go "
                f"with `{at[-1]}`. Measure the two in separate runs",
                at,
            )
    if model.capacity and (model.profiles or model.per_shape):
        raise InputError(
            "a capacity search chooses its own profiles. Leave these out, or add --profiles auto. "
            "--dim or --shapes gives a request's size, and --batch-sizes the largest batch",
            ("profiles",),
        )


class CampaignSpec(Settings):
    """What to measure: models, at precisions and in profiles, with backends, on devices."""

    name: Text = Field(description="What rows call the campaign; by default the file's stem.")
    models: Annotated[list[ModelSpec], OneOrMany, _SOME] = Field(description="The models.")
    dims: Dims = _key({}, "Sizes by the name of a dimension, for each model that has it.")

    @model_validator(mode="before")
    @classmethod
    def _misplaced(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key in ModelSpec.model_fields and key not in cls.model_fields:
                raise InputError(f"'{key}' is about one model. Move it under `models`", (key,))
        return given

    @model_validator(mode="after")
    def _timing_fits(self) -> Self:
        for index, model in enumerate(map(self.effective, self.models)):
            try:
                check_together(model.timing, model.paced, model.whole_module)
                _check_capacity(model)
            except InputError as error:
                raise InputError(str(error), ("models", index, *error.at)) from None
        return self

    def effective(self, model: ModelSpec) -> ModelSpec:
        """Return the model with the campaign's settings filled in. Sections merge key by key."""
        inherited = {name: sizes for name, sizes in self.dims.items() if name not in model.dims}
        filled: dict[str, Any] = {"dims": inherited | model.dims} if inherited else {}
        for key in Settings.model_fields:
            ours, theirs = getattr(self, key), getattr(model, key)
            if key == "exclude":
                filled[key] = [*theirs, *ours]
            elif isinstance(theirs, Section):
                own = {name: getattr(theirs, name) for name in theirs.model_fields_set}
                filled[key] = ours.model_copy(update=own)
            elif key not in model.model_fields_set:
                filled[key] = ours
        return model.model_copy(update=filled)
