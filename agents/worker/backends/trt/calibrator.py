"""INT8 calibration by TensorRT itself, in the versions that still have it."""

from __future__ import annotations

import json
import struct
from typing import Any

from agents.worker import tensors
from agents.worker.backends.trt.library import Library
from agents.worker.contract import CALIBRATION_CACHE_FILE, SCALES_FILE, Recipe, StepError, Workspace
from agents.worker.timing.cuda import Cuda


def calibrator(library: Library, inputs: list[Any], recipe: Recipe, workspace: Workspace) -> Any:
    """Feeds the bundle's batches, or hands over the calibration cache that it holds."""
    trt, folder = library.trt, workspace.bundles / str(recipe.calibration)
    given = folder / CALIBRATION_CACHE_FILE
    batches = iter(sorted(folder.glob("*.npz")))
    # TensorRT calibrates at the opt shape of the calibration profile, whatever it is fed.
    ranges = recipe.profiles[0].ranges if recipe.profiles else {}
    by_name = {tensor.name: tensor for tensor in inputs}
    cuda = Cuda()

    class Calibrator(trt.IInt8EntropyCalibrator2):  # type: ignore[name-defined, misc]
        def get_batch_size(self) -> int:
            return 1  # The batch is part of the shape.

        def get_batch(self, names: list[str]) -> list[int] | None:
            path = next(batches, None)
            if path is None:
                return None
            cuda.free_buffers()
            batch = tensors.load(path)
            return [cuda.upload(self._fitted(name, batch[name])) for name in names]

        def _fitted(self, name: str, array: Any) -> Any:
            tensor = by_name[name]
            if name in ranges and not tensor.is_shape_tensor:
                array = tensors.fit(array, ranges[name].opt)
            # Before version 10, int64 becomes int32. An input made int8 calibrates in fp32.
            wanted = {"INT32": "int32", "HALF": "float16"}.get(tensor.dtype.name)
            return array.astype(wanted or ("float32" if array.dtype.kind == "f" else array.dtype))

        def read_calibration_cache(self) -> bytes | None:
            return given.read_bytes() if given.is_file() else None

        def write_calibration_cache(self, cache: Any) -> None:
            (workspace.output / CALIBRATION_CACHE_FILE).write_bytes(bytes(cache))

    return Calibrator()


def write_scales(names: list[str], recipe: Recipe, workspace: Workspace) -> None:
    """Keep beside the engine what one step of each int8 input and output stands for."""
    folders = workspace.bundles / str(recipe.calibration), workspace.output
    paths = [folder / CALIBRATION_CACHE_FILE for folder in folders]
    text = next((path.read_text(errors="replace") for path in paths if path.is_file()), "")
    written = dict(line.rpartition(": ")[::2] for line in text.splitlines())
    scales = {}
    for name in names:
        if name not in written:
            raise StepError(f"the calibration cache has no scale for '{name}', to make it int8")
        scales[name] = struct.unpack(">f", bytes.fromhex(written[name].strip().zfill(8)))[0]
    (workspace.output / SCALES_FILE).write_text(json.dumps(scales))
