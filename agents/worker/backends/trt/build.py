"""Build a serialized TensorRT engine from an ONNX file and its optimization profiles."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import replace
from typing import Any, ContextManager

from agents.worker.backends.trt import dla
from agents.worker.backends.trt.calibrator import calibrator, check_calibration, write_scales
from agents.worker.backends.trt.configure import configure, set_io_formats
from agents.worker.backends.trt.inspector import inspect_layers
from agents.worker.backends.trt.library import Library
from agents.worker.backends.trt.timings import start_timings
from agents.worker.contract import (
    ENGINE_FILE,
    MODEL_FILE,
    TIMING_CACHE_FILE,
    EngineFacts,
    Fault,
    Job,
    Pass,
    Profile,
    Recipe,
    StepError,
    TimingCache,
    Workspace,
)
from agents.worker.placement import read_placement
from agents.worker.timing.telemetry import disturbance, watched

_REFORMATTED = "the GPU converts the inputs and outputs to and from the DLA's formats"


def build(job: Job, workspace: Workspace) -> EngineFacts:
    """Write the engine to the workspace's output folder, and return the facts about it."""
    library, settings = Library(job, workspace), job.recipe.builder
    dla_alone = settings.dla_core is not None and not settings.gpu_fallback
    try:
        return _build(library, job, workspace, direct_io=dla_alone)
    except _DlaRefusal:
        if settings.input_formats and settings.output_formats:
            raise
    # A DLA reads and writes only formats of its own, and a model's are seldom those.
    library.log.placements.clear()
    facts = _build(library, job, workspace, direct_io=False)
    return {**facts, "remark": ", and ".join(filter(None, (facts.get("remark"), _REFORMATTED)))}


class _DlaRefusal(StepError):
    """A DLA cannot run the whole network without the GPU's help."""


def _build(library: Library, job: Job, workspace: Workspace, direct_io: bool) -> EngineFacts:
    builder, recipe = library.builder(), job.recipe
    start = time.perf_counter()
    network = builder.create_network(library.network_flags(not recipe.builder.weakly_typed))
    # The parser owns the weights, so it has to outlive the build.
    parser = library.trt.OnnxParser(network, library.logger)
    on_dla = recipe.builder.dla_core is not None
    if on_dla and not recipe.builder.weakly_typed:
        parser.set_flag(library.named("OnnxParserFlag", "ADJUST_FOR_DLA", "a DLA's typed graph"))
    if not parser.parse_from_file(str(workspace.file(recipe.model, MODEL_FILE))):
        raise _parse_failure(library, parser)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]

    config = builder.create_builder_config()
    built_with = configure(library, network, config, recipe.builder, direct_io)
    scaled = set_io_formats(library, network, recipe)
    _add_profiles(library, builder, config, inputs, recipe)
    if recipe.calibration:
        calibration = _add_calibrator(library, builder, config, inputs, recipe, workspace)

    timings, started_from = start_timings(library, config, job, workspace)
    reusing = started_from == TimingCache.REUSED
    known_bytes = memoryview(timings.serialize()).nbytes if reusing else 0
    layers = [network.get_layer(index) for index in range(network.num_layers)] if on_dla else []
    names = [layer.name for layer in layers if layer.type != library.trt.LayerType.CONSTANT]
    with _watched(job) if timings is not None else contextlib.nullcontext(Pass()) as readings:
        built = builder.build_serialized_network(network, config)
    if recipe.calibration:
        check_calibration(library, calibration, built)
    if built is None and on_dla and not recipe.builder.gpu_fallback:
        raise _dla_failure(library)
    plan = memoryview(library.require(built, "build the engine", Fault.SHAPE))
    build_s = time.perf_counter() - start
    (workspace.output / ENGINE_FILE).write_bytes(plan)
    if timings is not None:
        timed = memoryview(config.get_timing_cache().serialize())
        (workspace.output / TIMING_CACHE_FILE).write_bytes(timed)
        # `check` takes `reused` for the same kernels as before, but these may be others' timings.
        if reusing and timed.nbytes > known_bytes:
            started_from = TimingCache.NEW
    facts: EngineFacts = {"build_s": build_s, "engine_bytes": plan.nbytes, "built_with": built_with}
    facts["timing_cache"], facts["build_disturbed"] = started_from, disturbance(readings)
    if scaled:
        write_scales(scaled, recipe, workspace)
    if on_dla:
        runtime = library.runtime(recipe.builder.dla_core)
        engine = library.require(runtime.deserialize_cuda_engine(plan), "load the engine")
        placement = read_placement(library.log.placements)
        inspected = inspect_layers(library.trt, engine)
        facts.update(dla.check_built(placement, inspected, names, recipe.builder.gpu_fallback))
    if recipe.timing_cache and started_from != TimingCache.GIVEN:
        facts["remark"] = "built without the given timing cache, which this TensorRT did not take"
    return facts


def _watched(job: Job) -> ContextManager[Pass]:
    """Watch for what would spoil the builder's timings. A Jetson's sensors tell none of that."""
    return watched(replace(job, budget=replace(job.budget, telemetry=not job.target.shares_module)))


def _add_profiles(
    library: Library, builder: Any, config: Any, inputs: list[Any], recipe: Recipe
) -> None:
    ranged = [wanted for wanted in recipe.profiles if wanted.ranges]
    profiles = [_profile(library, builder, inputs, wanted) for wanted in ranged]
    for profile in profiles:
        if config.add_optimization_profile(profile) < 0:
            raise library.failure("use the profile", Fault.SHAPE)


def _add_calibrator(
    library: Library,
    builder: Any,
    config: Any,
    inputs: list[Any],
    recipe: Recipe,
    workspace: Workspace,
) -> Any:
    """Return the calibrator, which has to outlive the build."""
    calibration = calibrator(library, inputs, recipe, workspace)
    config.int8_calibrator = calibration
    if first := next((wanted for wanted in recipe.profiles if wanted.ranges), None):
        # It gets a profile of its own, since TensorRT overwrites its min and max with its opt.
        at_opt = _profile(library, builder, inputs, first)
        library.require(config.set_calibration_profile(at_opt), "calibrate")
    return calibration


def _dla_failure(library: Library) -> StepError:
    failure = library.failure("build the engine")
    if failure.fault != Fault.MODEL:
        return failure
    advice = "`builder: {gpu_fallback: true}` leaves a layer or a format to the GPU"
    return _DlaRefusal(f"{failure.reason.rstrip('.')}. {advice}")


def _parse_failure(library: Library, parser: Any) -> StepError:
    causes = []
    for error in map(parser.get_error, range(min(parser.num_errors, 3))):
        if hasattr(error, "node_name") and error.node_operator():
            node = f"node '{error.node_name() or error.node()}' ({error.node_operator()})"
        else:  # Before version 10, only the log has more than its number.
            logged = library.said(rf"While parsing node number {error.node()} \[(.*?)\]:?$")
            node = f"node {error.node()}" + (f" ({logged})" if logged else "")
        cause = " ".join(error.desc().split())
        if re.search(r"creator &&|Plugin not found|No importer registered", cause):
            cause = "this version has no such operator, and no plugin supplies it"
        elif re.search(r"Op type \S+ is not supported in TensorRT-RTX", cause):
            cause = "TensorRT-RTX has no such operator, and takes no plugins. Use full TensorRT"
        causes.append(f"{node}: {cause}")
    if not causes:
        return library.failure("read the model")
    return StepError(f"TensorRT could not import {'; '.join(dict.fromkeys(causes))}")


def _profile(library: Library, builder: Any, inputs: list[Any], wanted: Profile) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        bounds = wanted.ranges.get(tensor.name)
        if bounds is None:
            if tensor.is_shape_tensor:
                raise StepError(
                    f"TensorRT takes '{tensor.name}' as a shape tensor. List it under the "
                    "model's `shape_inputs`, and give its values under `shapes`"
                )
            continue
        try:
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, bounds.min, bounds.opt, bounds.max)
            elif any(size < 0 for size in tensor.shape):
                profile.set_shape(tensor.name, bounds.min, bounds.opt, bounds.max)
        except (RuntimeError, ValueError):
            raise library.failure(f"use the range of '{tensor.name}'", Fault.SHAPE) from None
    return profile
