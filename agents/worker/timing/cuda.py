"""The CUDA driver, through ctypes: no binary wheel fits every JetPack, but libcuda is there."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from agents.worker.contract import Fault, Shape, StepError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_OUT_OF_MEMORY, _NOT_READY = 2, 600
_ILLEGAL_ACCESS = range(700, 720)
_NON_BLOCKING_STREAM = 1
_RELAXED_CAPTURE = 2
_BLOCKING_SYNC = 1
_INTEGRATED, _L2_CACHE_SIZE = 18, 38


class Cuda:
    """One stream and its buffers, on the one GPU that CUDA_VISIBLE_DEVICES leaves a worker.

    A wait for the stream or an event spins a core, unless it `sleeps`.
    """

    def __init__(self, sleeps: bool = False) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise StepError(f"the NVIDIA driver does not load: {error}", Fault.DEVICE) from None
        self._call("cuInit", 0)
        self._device = c_int()
        self._call("cuDeviceGet", byref(self._device), 0)
        # TensorRT and ONNX Runtime work in the primary context too.
        self._context = self._create("cuDevicePrimaryCtxRetain", self._device)
        self.use_on_this_thread()
        self._stream = self._create("cuStreamCreate", _NON_BLOCKING_STREAM)
        self._buffers: dict[int, int] = {}
        self._pinned: list[c_void_p] = []
        self._events: list[c_void_p] = []
        self._event_flags = _BLOCKING_SYNC if sleeps else 0
        self._usleep = ctypes.CDLL(None).usleep

    def use_on_this_thread(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    @property
    def stream(self) -> int:
        return self._stream.value or 0

    def synchronize(self) -> None:
        """Wait for every stream: a backend may upload its weights on one of its own."""
        self._call("cuCtxSynchronize")

    def wait(self) -> None:
        if self._event_flags:
            [done] = self.events(1)
            self.record(done)
            self._call("cuEventSynchronize", done)
        else:
            self._call("cuStreamSynchronize", self._stream)

    def hold(self, seconds: float) -> None:
        """Pause the stream, so that what is queued meanwhile then runs without gaps."""
        # libc's usleep takes its one argument as a host function does, and needs no Python.
        self._call("cuLaunchHostFunc", self._stream, self._usleep, c_void_p(int(seconds * 1e6)))

    def l2_bytes(self) -> int:
        return self._attribute(_L2_CACHE_SIZE)

    def shares_host_memory(self) -> bool:
        """As a Jetson or a GB10 does."""
        return bool(self._attribute(_INTEGRATED))

    def allocated_bytes(self) -> int:
        return sum(self._buffers.values())

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        address = c_uint64()
        # An empty tensor still needs an address.
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self._buffers[address.value] = size
        return address.value

    def allocate_pinned(self, size: int) -> int:
        self._pinned.append(self._create("cuMemHostAlloc", c_size_t(max(size, 1)), 0))
        return self._pinned[-1].value or 0

    def free_buffers(self) -> None:
        self.synchronize()
        while self._buffers:
            self._call("cuMemFree_v2", c_uint64(self._buffers.popitem()[0]))
        while self._pinned:
            self._call("cuMemFreeHost", self._pinned.pop())

    def clear(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), self._stream)

    def copy_in(self, address: int, host: int, size: int) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(host), size)

    def copy_out(self, address: int, host: int, size: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", c_void_p(host), c_uint64(address), size)

    def upload(self, array: NDArray[Any]) -> int:
        address = self.allocate(array.nbytes)
        self.copy_in(address, array.ctypes.data, array.nbytes)
        self.synchronize()
        return address

    def download(self, address: int, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        self.copy_out(address, array.ctypes.data, array.nbytes)
        self.synchronize()
        return array

    def events(self, count: int) -> list[c_void_p]:
        """The first `count` of this stream's pool: one user at a time."""
        while len(self._events) < count:
            self._events.append(self._create("cuEventCreate", self._event_flags))
        return self._events[:count]

    def record(self, event: c_void_p) -> None:
        self._call("cuEventRecord", event, self._stream)

    def has_passed(self, event: c_void_p) -> bool:
        status = self._driver.cuEventQuery(event)
        if status != _NOT_READY:
            self._check("cuEventQuery", status)
        return not status

    def wait_for(self, event: c_void_p) -> None:
        """Make the stream, and not the host, wait for another stream's event."""
        self._call("cuStreamWaitEvent", self._stream, event, 0)

    def elapsed_ms(self, start: c_void_p, end: c_void_p) -> float:
        """Wait for `end`, and return the time between the two events."""
        self._call("cuEventSynchronize", end)
        elapsed = c_float()
        self._call("cuEventElapsedTime", byref(elapsed), start, end)
        return elapsed.value

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, and return a function that replays it."""
        executable = self._create("cuGraphInstantiateWithFlags", self._graph(enqueue), c_uint64(0))
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def kernel_names(self, enqueue: Callable[[], None]) -> list[str]:
        """Those that `enqueue` launches. Before CUDA 12.3, only a graph's drawing names them."""
        with tempfile.NamedTemporaryFile("r", dir=".") as drawing:
            self._call("cuGraphDebugDotPrint", self._graph(enqueue), os.fsencode(drawing.name), 0)
            return re.findall(r'label="\d+\n(.+)', drawing.read())

    def _graph(self, enqueue: Callable[[], None]) -> c_void_p:
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            status = self._driver.cuStreamEndCapture(self._stream, byref(graph))
        self._check("cuStreamEndCapture", status)
        return graph

    def _attribute(self, which: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), which, self._device)
        return value.value

    def _copy(self, function: str, target: Any, source: Any, size: int) -> None:
        if size:
            self._call(function, target, source, c_size_t(size), self._stream)

    def _create(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(function, byref(handle), *arguments)
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._driver, function)(*arguments)
        if status:
            self._check(function, status)

    def _check(self, function: str, status: int) -> None:
        if not status:
            return
        name = c_char_p()
        self._driver.cuGetErrorName(status, byref(name))
        reason = f"{function} failed with {(name.value or b'an error').decode()} ({status})"
        if status == _OUT_OF_MEMORY:
            raise StepError(f"out of GPU memory: {reason}", Fault.MEMORY)
        raise StepError(reason, Fault.CRASH if status in _ILLEGAL_ACCESS else Fault.DEVICE)
