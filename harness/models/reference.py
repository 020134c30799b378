"""Compute the outputs that engines are checked against, with the original model on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from agents.worker import tensors
from agents.worker.backends.ort import explain, import_quietly
from agents.worker.contract import TENSORS_FILE
from agents.worker.tensors import Tensors, output_errors
from inventory.probe.cpu import find_cpu

T = TypeVar("T")
_PROBE_ROWS = 3
_sessions: dict[tuple[Any, Path], Any] = {}


def cpu_session(model: Path, edited: bytes | None = None) -> Any:
    """Load the model, or an `edited` skeleton of it whose weights stay in the model's files."""
    ort = import_quietly()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Left to itself, it pins a thread to every core, even one that is kept free for a timing.
    options.intra_op_num_threads = find_cpu(Path("/"))["threads"]
    # The graph as it is written: fusions approximate, and packing copies every weight.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if edited:
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(model.parent))
    try:
        return ort.InferenceSession(edited or str(model), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise explain(error) from None


def run_session(session: Any, names: list[str], inputs: Tensors) -> list[Any]:
    try:
        return session.run(names, inputs)
    except Exception as error:
        raise explain(error) from None


def kept_session(load: Callable[[Path], T], model: Path) -> T:
    """Load a model once for all its shapes, and let go of the model before it."""
    if any(path != model for _, path in _sessions):
        forget_session()
    if (load, model) not in _sessions:
        _sessions[load, model] = load(model)
    return _sessions[load, model]


def forget_session() -> None:
    _sessions.clear()


def write_reference(
    model: Path, inputs_file: Path, batch_axes: dict[str, int], random: bool, folder: Path
) -> dict[str, Any]:
    """Where the stored inputs are a few rows that repeat, run only those, if that is the same."""
    session = kept_session(cpu_session, model)
    names = [output.name for output in session.get_outputs() if output.type.startswith("tensor")]

    def run(inputs: Tensors) -> Tensors:
        outputs = dict(zip(names, run_session(session, names, inputs), strict=True))
        return {name: array for name, array in outputs.items() if array.dtype.kind in "fiub"}

    rows, shapes = tensors.load_stored(inputs_file)
    outputs, full_shapes = None, None
    if batch_axes and not random and any(rows[n].shape != shapes[n] for n in rows):
        name, axis = next(iter(batch_axes.items()))
        outputs = _rows_if_independent(run, rows, batch_axes)
        full_shapes = {n: (shapes[name][axis], *a.shape[1:]) for n, a in (outputs or {}).items()}
    varying = []
    if outputs is None:
        inputs = tensors.load(inputs_file)
        outputs = run(inputs)
        again = run(inputs) if random else outputs
        varying = [name for name in outputs if not _close(again[name], outputs[name])]
    tensors.save(folder / TENSORS_FILE, outputs, full_shapes)
    return {"random_outputs": varying}


def _rows_if_independent(run: Any, rows: Tensors, batch_axes: dict[str, int]) -> Tensors | None:
    """Return the rows' outputs, if each is the same in a smaller batch and in another place."""
    name, axis = next(iter(batch_axes.items()))
    count, picked = rows[name].shape[axis], np.arange(_PROBE_ROWS, 0, -1)
    fewer = {n: a.take(picked, batch_axes[n]) if n in batch_axes else a for n, a in rows.items()}
    try:
        outputs, probed = run(rows), run(fewer)
    except Exception:  # The model may take its full batch only.
        return None
    independent = all(
        array.shape[:1] == (count,) and _close(probed[name], array[picked])
        for name, array in outputs.items()
    )
    return outputs if independent else None


def _close(first: Any, second: Any) -> bool:
    errors = output_errors(first, second)
    alike = errors.get("rel_error", 0) < 1e-5 and errors.get("agreement", 1) == 1
    return first.shape == second.shape and alike and not errors["nonfinite"]
