"""A backend builds an engine and loads it. Buffers, streams and timing are not its business."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from agents.worker.contract import Case, Job, Workspace
    from agents.worker.tensors import Tensors
    from agents.worker.timing.cuda import Cuda

_MODULES = {"tensorrt": "trt", "onnxruntime": "ort"}
NAMES = tuple(_MODULES)


class Engine(Protocol):
    """A loaded engine. Its methods raise StepError."""

    no_graph_reason: str | None
    uploaded: dict[int, Any]  # The bound inputs, as the device holds them, by address.

    def bind(self, case: Case, inputs: Tensors) -> dict[str, Any]:
        """Put the inputs on the device, and report what only the engine knew of the case."""

    def enqueue(self) -> None:
        """Start one inference on the stream; on a CPU, run it."""

    def outputs(self) -> Tensors: ...

    def output_buffers(self) -> dict[int, int]:
        """The size in bytes of each output on the device, by address, after a run."""

    def held_bytes(self) -> int | None:
        """The device memory of its weights and its scratch space, if the backend tells that."""

    def check_case(self) -> dict[str, Any]:
        """After a run, report the types of the matrix layers, if they can differ by case."""

    def finish_check(self) -> dict[str, Any]:
        """Keep what speeds later loads up, and report what holds for every case."""

    def profile_layers(self, warmup: int, iterations: int) -> list[dict[str, Any]]:
        """Each layer, in the order that they run, with its `samples_ms`."""


class Backend(Protocol):
    def probe(self) -> dict[str, Any] | None:
        """The version and the features, or None if it is not installed."""

    def build(self, job: Job, workspace: Workspace) -> dict[str, Any]:
        """Write the engine to `workspace.output`, and report `build_s` and `engine_bytes`."""

    def load(
        self, job: Job, workspace: Workspace, cuda: Cuda | None, checking: bool, twin: Any = None
    ) -> Engine:
        """`twin` is this engine on another stream, whose weights may be shared."""


def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
