"""libcuda on host memory, with a clock for each stream that only its kernels advance."""

import ctypes
import itertools
import os
import threading
import uuid
from collections import defaultdict
from pathlib import Path

import fake_nvml

NO_DEVICE, CAPTURE_INVALIDATED = 100, 901
TOTAL_BYTES, L2_BYTES = 2**34, 2**16
BYTES_PER_MS = 10**6


class Driver:
    def __init__(self):
        self.memory, self.events, self.graphs, self.pinned = {}, {}, [], {}
        self.now_ms, self.capturing, self.invalidated = defaultdict(float), None, False
        self.event_flags = set()
        self.handles, self.thread = itertools.count(1), threading.local()

    def launch(self, kernel, ms, stream, capturable=True, names=()):
        """What a backend does to put work on the stream."""
        if self.capturing is None:
            kernel()
            self.now_ms[stream] += ms
        else:
            self.capturing.append((kernel, ms, names))
            self.invalidated |= not capturable

    def require(self, address, size):
        assert size <= len(self.memory[address]), "a buffer is too small"
        return address

    def _visible(self):
        wanted = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        # As with the real one, the numbering is not NVML's.
        listed = [gpu["uuid"] for gpu in fake_nvml.gpus()][::-1]
        wanted = itertools.takewhile(lambda e: not e.isdigit() or int(e) < len(listed), wanted)
        found = [listed[int(entry)] if entry.isdigit() else entry for entry in wanted if entry]
        gone = Path(os.environ.get("FAKE_CONTROL", "/nonexistent"))
        return [name for name in found if not (gone / f"vanished-{name}").exists()]

    def cuInit(self, flags):
        return int(os.environ.get("FAKE_CUDA_ERROR", 0 if self._visible() else NO_DEVICE))

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self._visible())
        return 0

    def cuDeviceGetUuid_v2(self, raw, ordinal):
        raw.raw = uuid.UUID(self._visible()[ordinal][4:]).bytes
        return 0

    def cuGetErrorName(self, status, name):
        names = {NO_DEVICE: b"CUDA_ERROR_NO_DEVICE", 802: b"CUDA_ERROR_SYSTEM_NOT_READY"}
        name._obj.value = names.get(status, b"CUDA_ERROR")
        return 0

    def cuDeviceGet(self, device, ordinal):
        return 0

    def cuCtxSetCurrent(self, context):
        self.thread.context = context
        return 0

    def _handle(self, handle, *_):
        handle._obj.value = next(self.handles)
        self.events[handle._obj.value] = None
        return 0

    cuDevicePrimaryCtxRetain = cuStreamCreate = _handle

    def cuEventCreate(self, event, flags):
        if flags not in self.event_flags:
            print("waits on events", "sleep" if flags & 1 else "spin")
        self.event_flags.add(flags)
        return self._handle(event)

    def cuCtxSynchronize(self):
        return CAPTURE_INVALIDATED if self.capturing is not None else 0

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = TOTAL_BYTES - sum(map(len, self.memory.values()))
        if "FAKE_INTEGRATED" in os.environ:  # The page cache grows meanwhile.
            free._obj.value -= next(self.handles) * 2**24
        return 0

    def cuMemAlloc_v2(self, address, size):
        if not size.value:
            return 1
        buffer = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(buffer)
        self.memory[address._obj.value] = buffer
        return 0

    def cuMemFree_v2(self, address):
        del self.memory[address.value]
        return 0

    def cuMemHostAlloc(self, address, size, flags):
        if "FAKE_NO_PINNED" in os.environ:
            return 2
        buffer = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(buffer)
        self.pinned[address._obj.value] = buffer
        return 0

    def cuMemFreeHost(self, address):
        del self.pinned[address.value]
        return 0

    def cuMemsetD8Async(self, address, value, size, stream):
        ctypes.memset(self.require(address.value, size.value), value, size.value)
        self.now_ms[stream.value] += size.value / BYTES_PER_MS
        return 0

    def _copy(self, target, source, host, size, stream):
        assert size.value <= len(self.pinned.get(host.value, range(size.value)))
        ctypes.memmove(target, source, size.value)
        self.now_ms[stream.value] += size.value / BYTES_PER_MS
        return 0

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        return self._copy(self.require(target.value, size.value), source, source, size, stream)

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        return self._copy(target, self.require(source.value, size.value), target, size, stream)

    def cuLaunchHostFunc(self, stream, function, microseconds):
        self.now_ms[stream.value] += microseconds.value / 1000
        return 0

    def cuStreamSynchronize(self, stream):
        return self.cuCtxSynchronize()

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = {18: "FAKE_INTEGRATED" in os.environ, 38: L2_BYTES}[attribute]
        return 0

    def cuEventRecord(self, event, stream):
        assert self.thread.context, "each thread needs the context"
        self.events[event.value] = self.now_ms[stream.value]
        return 0

    def cuEventSynchronize(self, event):
        return 0

    cuEventQuery = cuEventSynchronize

    def cuStreamWaitEvent(self, stream, event, flags):
        self.now_ms[stream.value] = max(self.now_ms[stream.value], self.events[event.value])
        return 0

    def cuEventElapsedTime(self, elapsed, start, end):
        elapsed._obj.value = self.events[end.value] - self.events[start.value]
        return 0

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.capturing, self.invalidated = [], False
        return 0

    def cuStreamEndCapture(self, stream, graph):
        self.graphs.append(self.capturing)
        self.capturing, graph._obj.value = None, len(self.graphs)
        return CAPTURE_INVALIDATED if self.invalidated else 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable._obj.value = graph.value
        return 0

    def cuGraphDebugDotPrint(self, graph, path, flags):
        names = [name for *_, names in self.graphs[graph.value - 1] for name in names]
        nodes = [f'"node_{i}"[label="{i}\n{name}\n"];' for i, name in enumerate(names)]
        Path(os.fsdecode(path)).write_text("\n".join(nodes))
        return 0

    def cuGraphLaunch(self, executable, stream):
        for kernel, ms, _ in self.graphs[executable.value - 1]:
            self.launch(kernel, ms, stream.value)
        return 0


driver = Driver()
