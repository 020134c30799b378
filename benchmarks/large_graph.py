"""CPU time and memory of `run --layers` and `layers` on a CPU, as a graph gets more nodes.

python -m benchmarks.large_graph [--nodes 5000 50000] [--block 50]

ONNX Runtime's time to load the graph is counted apart from the rest, which is called ours. Exits 1
if the first size takes 1 GB, or if our time grows faster than the graph. A smaller --block
means more weights, with which ONNX Runtime's loads grow much faster than the graph.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

from tests.support.commands import each_still_there
from tests.support.models import weights

TARGET_MB = 1000
# As `sitecustomize`, this has each of our processes note the CPU time of its sessions' loads.
STOPWATCH = """
import importlib, os, time

def import_module(name, package=None, original=importlib.import_module):
    module = original(name, package)
    if name == "onnxruntime" and module.InferenceSession.__module__ != __name__:
        class Timed(module.InferenceSession):
            def __init__(self, *arguments, **options):
                start = time.process_time()
                super().__init__(*arguments, **options)
                with open(os.path.join(os.path.dirname(__file__), "loads"), "a") as loads:
                    print(time.process_time() - start, file=loads)
        module.InferenceSession = Timed
    return module

importlib.import_module = import_module
"""


class Cost(NamedTuple):
    ours_s: float
    loads_s: list[float]
    peak_mb: float


def write_model(path: Path, count: int, block_size: int) -> Path:
    """Write residual blocks of small nodes. Each starts with a product and a bias."""
    nodes, constants, tensor = [], [], "x"
    for block in range(count // block_size):
        scope = f"/blocks.{block}/"
        for name, shape in (("weight", (8, 8)), ("bias", (8,))):
            values = weights(*shape, seed=block) / 100
            constants.append(numpy_helper.from_array(values, scope + name))
        activations = itertools.islice(itertools.cycle([("Neg",), ("Tanh",)]), block_size - 3)
        steps = [("MatMul", f"{scope}weight"), ("Add", f"{scope}bias"), *activations]
        for number, (operator, *given) in enumerate([*steps, ("Sub", tensor)]):
            name = f"{scope}{operator}_{number}"
            nodes.append(helper.make_node(operator, [tensor, *given], [f"{name}_output_0"], name))
            tensor = f"{name}_output_0"
    ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 8])] for n in ("x", tensor))
    graph = helper.make_graph(nodes, "blocks", *ends, constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


def cost(folder: Path, *words: str | Path) -> Cost:
    """Run a command. Memory is the most that all its processes held at once, Ray's included."""
    loads = folder / "site" / "loads"
    loads.write_text("")
    variables = {"PYTHONPATH": str(loads.parent), "TRTFLEET_CACHE": str(folder / "cache")}
    command = [Path(sys.executable).with_name("trtfleet"), *words, "--store", folder / "store"]
    peak, used = 0, dict[psutil.Process, float]()

    def sample(member: psutil.Process) -> int:
        # Ray's processes are killed and not waited for, so their time reaches no parent's account.
        used[member] = sum(member.cpu_times()[:2])
        return member.memory_full_info().pss  # It counts a shared library once.

    with tempfile.TemporaryFile("w+") as said:
        process = psutil.Popen(command, env=os.environ | variables, stdout=said, stderr=said)
        while process.poll() is None:
            peak = max(peak, sum(each_still_there([process, *process.children(True)], sample)))
            time.sleep(0.1)
        said.seek(0)
        assert process.returncode == 0, said.read()
    loads_s = [float(line) for line in loads.read_text().split()]
    return Cost(sum(used.values()) - sum(loads_s), loads_s, peak / 1e6)


def costs(count: int, block_size: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(STOPWATCH)
        model = write_model(folder / "blocks.onnx", count, block_size)
        options = ("--layers", "--devices", "kind=cpu", "--passes", "2")
        return {
            "run --layers": cost(folder, "run", model, *options),
            "layers": cost(folder, "layers", "--by", "node", "--format", "csv"),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[5000, 50000])
    parser.add_argument("--block", type=int, default=50, help="nodes to a matrix of weights")
    given, found = parser.parse_args(), {}
    sizes = given.nodes
    for count in sizes:
        found[count] = costs(count, given.block)
        for command, (ours_s, loads_s, peak_mb) in found[count].items():
            loads = f", {sum(loads_s):.1f} s in {len(loads_s)} loads" if loads_s else ""
            print(f"{count:,} nodes, {command}: {ours_s:.1f} s of ours{loads}, {peak_mb:.0f} MB")
    first, last, growth = found[sizes[0]], found[sizes[-1]], sizes[-1] / sizes[0]
    met = all(measured.peak_mb < TARGET_MB for measured in first.values())
    for command in first:
        ours = last[command].ours_s / first[command].ours_s
        line = f"{growth:g} times the nodes, {command}: {ours:.1f} times our time"
        if first[command].loads_s:
            line += f", {sum(last[command].loads_s) / sum(first[command].loads_s):.0f} times loads'"
        print(line)
        met &= ours <= growth
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
