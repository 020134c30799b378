"""Export a campaign as a folder that plans on whichever host it reaches."""

from __future__ import annotations

import contextlib
import json
import logging
import pickle
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from agents.cache import Cache, file_digest
from agents.offline import JOBS_FILE
from agents.worker.contract import StepError
from harness.campaign.campaign import Campaign
from harness.models.facts import Facts
from harness.planning.model import Model
from harness.planning.resolve import resolve_models
from harness.run.arrived import ANY_HOST_FORMAT, TEMPLATES
from harness.run.carried import (
    CARGO_FILE,
    FILES,
    Answers,
    Cargo,
    CarriedCampaign,
    CarriedModel,
    CarriedSection,
    StandIn,
)
from harness.run.files import JobFiles
from harness.run.folder import new_folder
from harness.run.prepare import Preparer
from harness.run.recorder import RunRecorder
from harness.run.variants import Variant, find_variants
from results.errors import NothingToDo
from results.schema import Row
from results.store import Store

log = logging.getLogger("trtfleet")

# The modules that travel beside `agents` and `inventory`, and so run on Python 3.8 with NumPy.
PLANNER = (
    "harness.campaign.wildcards",
    *(f"harness.models.{name}" for name in ("limits", "outputs")),
    *(f"harness.planning.{name}" for name in ("jobs", "places", "routes", "timed")),
    *(f"harness.run.{name}" for name in ("accuracy", "arrival", "carried", "files", "job_run")),
    *(f"results.{name}" for name in ("errors", "routes", "rows", "shapes", "steering")),
)
_PICKLE_PROTOCOL = 4
_Prepared = dict[str, JobFiles | StepError]


def export_any_host(campaign: Campaign, out: Path, announce: Callable[[str], None]) -> list[Row]:
    """Write the folder, and return a record of each graph in it."""
    models, cache = resolve_models(campaign), Cache()
    variants = find_variants(campaign, models)
    if not any(variant.runnable for variant in variants.values()):
        raise NothingToDo("there is nothing to run: every host would skip all of this campaign")
    with contextlib.ExitStack() as stack:
        stack.callback(cache.unpin)
        folder = stack.enter_context(new_folder(out, "harness.run.arrival", PLANNER))
        preparer = stack.enter_context(contextlib.closing(Preparer(cache, announce)))
        # A variant's planned row holds what the submitter records, for the hosts' rows to take.
        RunRecorder(Store.create(folder / TEMPLATES), campaign, preparer).begin(
            [
                replace(v.job, measurements=(replace(v.job.measurements[0], series=name),))
                for name, v in variants.items()
            ]
        )
        prepared = {name: _prepare(variant, preparer) for name, variant in variants.items()}
        parts = [(variants[name], part) for name in variants for part in prepared[name].values()]
        made = [(variant, part) for variant, part in parts if isinstance(part, JobFiles)]
        failed = (f"{v.job.model.spec.name}: {e}" for v, e in parts if isinstance(e, StepError))
        for failure in dict.fromkeys(failed):
            log.warning("%s. A host that needs this gets failed rows", failure)
        if not made:
            raise NothingToDo("there is nothing to run: no job's files could be made")
        _copy_files([files for _, files in made], cache, folder / FILES)
        carried = CarriedCampaign(tuple(map(_settings, campaign.models)))
        cargo = Cargo(carried, list(map(_model, models)), prepared)
        (folder / CARGO_FILE).write_bytes(pickle.dumps(cargo, _PICKLE_PROTOCOL))
        index = {"format": ANY_HOST_FORMAT, "cargo": file_digest(folder / CARGO_FILE)}
        (folder / JOBS_FILE).write_text(json.dumps(index))
    return _graphs(made)


def _prepare(variant: Variant, preparer: Preparer) -> _Prepared:
    """Make each shape's files apart, so that one that fails takes only its own job with it."""
    prepared: _Prepared = {}
    for spec, measurement in variant.runnable.items():
        try:
            prepared[spec] = preparer.files(replace(variant.job, measurements=(measurement,)))
        except StepError as error:
            prepared[spec] = error
    return prepared


def _copy_files(needed: list[JobFiles], cache: Cache, to: Path) -> None:
    """Copy each content once, under its digest, however many bundles hold it."""
    sources = {
        digest: cache.path(bundle) / name
        for files in needed
        for bundle in files.bundles()
        for name, digest in bundle.files.items()
    }
    to.mkdir()
    for digest, path in sources.items():
        shutil.copyfile(path, to / digest)


def _graphs(made: list[tuple[Variant, JobFiles]]) -> list[Row]:
    uses: dict[tuple[str, str, int], list[Variant]] = {}
    for variant, files in made:
        key = variant.job.model.spec.name, files.graph.digest, files.graph_bytes
        uses.setdefault(key, []).append(variant)
    return [
        {
            "model": model,
            "precisions": ",".join(dict.fromkeys(v.job.precision for v in variants)),
            "kinds": ",".join(dict.fromkeys(v.job.places[0].device.kind or "" for v in variants)),
            "graph_hash": digest,
            "graph_bytes": size,
        }
        for (model, digest, size), variants in uses.items()
    ]


def _settings(value: Any) -> Any:
    """Return settings with a stand-in for each section."""
    if isinstance(value, BaseModel):
        changed = value.model_dump(mode="json", exclude_defaults=True)
        return CarriedSection(changed=changed, **{key: _settings(item) for key, item in value})
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_settings, value))
    return value


def _answers(method: Callable[..., Any], calls: list[tuple[Any, ...]]) -> Answers:
    return Answers([(arguments, method(*arguments)) for arguments in calls])


def _model(model: Model) -> Model:
    shapes = [(shapes,) for timed in model.profiles for shapes in timed.shapes]
    limited = [(precision, o.name) for precision in model.precisions for o in model.facts.outputs]
    spec = _settings(model.spec)
    spec.timing.budget = _answers(model.spec.timing.budget, [()])
    spec.paced.pace = _answers(model.spec.paced.pace, [()])
    carried = CarriedModel(
        index=model.index,
        spec=spec,
        facts=_facts(model.facts, shapes),
        precisions=model.precisions,
        profiles=model.profiles,
        feeder=StandIn(steering_values=_answers(model.feeder.steering_values, shapes)),
        own_files={name: StandIn(precision=f.precision) for name, f in model.own_files.items()},
        fp32_nodes=model.fp32_nodes,
        unquantized_nodes=model.unquantized_nodes,
        calibration_cache=model.calibration_cache and model.calibration_cache.name,
        engine=model.engine and model.engine.name,
        opaque=model.opaque,
        capacity=model.capacity,
        reason=model.reason,
        stated_limits=_answers(model.stated_limits, limited),
        reordered=model.reordered_outputs(),
    )
    return cast(Model, carried)


def _facts(facts: Facts, shapes: list[tuple[Any, ...]]) -> StandIn:
    inputs = [
        StandIn(name=i.name, dims=i.dims, is_shape=i.is_shape, dynamic=i.dynamic)
        for i in facts.inputs
    ]
    axes = map(facts.batch_axis, facts.inputs)
    return StandIn(
        inputs=inputs,
        outputs=facts.outputs,
        precision=facts.precision,
        has_plugins=facts.has_plugins,
        transformer_share=facts.transformer_share,
        matrix_nodes=facts.matrix_nodes,
        batch=_answers(facts.batch, shapes),
        batch_axis=Answers([((i,), axis) for i, axis in zip(inputs, axes, strict=True)]),
    )
