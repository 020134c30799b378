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
    """Feeds the bundle's batches, or hands over the calibration cache that it holds.

    TensorRT only prints what a callback raises, and builds on from the batches that it had until
    then. So the calibrator keeps that as its `error`, to be raised after the build.
    """
    trt, folder = library.trt, workspace.bundles / str(recipe.calibration)
    given = folder / CALIBRATION_CACHE_FILE
    cache = given.read_bytes() if given.is_file() else None
    batches = iter(sorted(folder.glob("*.npz")))
    # TensorRT calibrates at the opt shape of the calibration profile, whatever it is fed.
    ranges = recipe.profiles[0].ranges if recipe.profiles else {}
    by_name = {tensor.name: tensor for tensor in inputs}
    cuda = Cuda()
    # A cache's first line names its algorithm, and only a calibrator of that kind may bring it.
    min_max = cache and b"MinMaxCalibration" in cache.partition(b"\n")[0]
    algorithm = trt.IInt8MinMaxCalibrator if min_max else trt.IInt8EntropyCalibrator2

    class Calibrator(algorithm):  # type: ignore[valid-type, misc]
        error: Exception | None = None
        cache_refused: bool = False

        def get_batch_size(self) -> int:
            return 1  # The batch is part of the shape.

        def get_batch(self, names: list[str]) -> list[int] | None:
            self.cache_refused = cache is not None  # A cache that is taken needs no batches.
            path = next(batches, None)
            if path is None:
                return None
            try:
                cuda.free_buffers()
                batch = tensors.load(path)
                return [cuda.upload(self._fitted(name, batch[name])) for name in names]
            except Exception as error:
                self.error = error
                return None

        def _fitted(self, name: str, array: Any) -> Any:
            tensor = by_name[name]
            if name in ranges and not tensor.is_shape_tensor:
                array = tensors.fit(array, ranges[name].opt)
            if array.dtype.kind == "f":  # It calibrates in fp32, whatever type an input was given.
                return array.astype("float32")
            # Before version 10, int64 becomes int32.
            return array.astype("int32") if tensor.dtype.name == "INT32" else array

        def read_calibration_cache(self) -> bytes | None:
            return cache

        def write_calibration_cache(self, written: Any) -> None:
            try:
                (workspace.output / CALIBRATION_CACHE_FILE).write_bytes(bytes(written))
            except OSError as error:
                self.error = error

    return Calibrator()


def check_calibration(library: Library, calibration: Any, built: Any) -> None:
    if calibration.error:
        raise calibration.error
    if built is None and calibration.cache_refused:
        failure = library.failure("build the engine")
        raise StepError(
            "TensorRT did not take the calibration cache, whose first line has to name its version "
            f"and entropy or min-max calibration; give `calibration.samples`. {failure.reason}",
            failure.fault,
        )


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
