"""A backend's module builds an engine and loads it. Streams and timing are common to all."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from agents.worker.contract import Case, CaseCheck, EngineFacts, Job, ProfiledLayer, Workspace
    from agents.worker.tensors import Tensors
    from agents.worker.timing.cuda import Cuda

_MODULES = {"tensorrt": "trt", "onnxruntime": "ort"}
NAMES = tuple(_MODULES)


class Engine(Protocol):
    """A loaded engine. Its methods raise StepError."""

    no_graph_reason: str | None
    uploaded: dict[int, Any]  # The bound inputs, as the device holds them, by address.

    def bind(self, case: Case, inputs: Tensors) -> CaseCheck:
        """Put the inputs on the device, and report what only the engine knew of the case."""

    def enqueue(self) -> None:
        """Start one inference on the stream; on a CPU, run it."""

    def outputs(self) -> Tensors: ...

    def output_buffers(self) -> dict[int, int]:
        """Return the size in bytes of each output on the device, by address, after a run."""

    def held_bytes(self) -> int | None:
        """Return the device memory of its weights and scratch space, if the backend tells it."""

    def check_case(self) -> CaseCheck:
        """After a run, report the types of the matrix layers, if they can differ by case."""

    def keep_kernels(self) -> None:
        """Keep the kernels that it has compiled, which speeds later loads up."""

    def finish_check(self) -> EngineFacts:
        """Keep its kernels, and report what holds for every case."""

    def profile_layers(self, warmup: int, iterations: int) -> list[ProfiledLayer]:
        """Return the layers in the order that they run. With no iterations, they have no times."""


class BackendModule(Protocol):
    """The functions that each backend's module offers."""

    def probe(self) -> dict[str, Any] | None:
        """Return the version and the features, or None if it is not installed."""

    def count_dla_cores(self) -> int:
        """Return how many of a Jetson's DLA cores it can use."""

    def build(self, job: Job, workspace: Workspace) -> EngineFacts:
        """Write the engine to `workspace.output`, and report `build_s` and `engine_bytes`."""

    def load(
        self, job: Job, workspace: Workspace, cuda: Cuda | None, checking: bool, twin: Any = None
    ) -> Engine:
        """Load the engine. `twin` is this engine on another stream, whose weights may be shared."""


def backend(name: str) -> BackendModule:
    return cast(BackendModule, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
