from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from agents.worker.backends import ort
from agents.worker.contract import StepError
from tests.support import models


def profiled(folder, names):
    steps = "\n".join(f"t{i + 1} = Tanh(t{i})" for i in range(len(names)))
    text = f"(float[1, 4] t0) => (float[1, 4] t{len(names)}) {{ {steps} }}"
    model = onnx.load(path := models.write(folder / "chain.onnx", text))
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    onnx.save(model, path)
    job = SimpleNamespace(
        data_sized_outputs=(), target=SimpleNamespace(threads=1), recipe=SimpleNamespace(model="")
    )
    session = ort.Session(job, SimpleNamespace(output=folder, file=lambda *_: path), None, True)
    session.bind(None, {"t0": np.ones((1, 4), np.float32)})
    return session.profile_layers(10, 100)


@pytest.mark.parametrize(("nodes", "iterations"), [(5, 100), (25, 20), (200, 5)])
def test_a_larger_graph_is_profiled_for_fewer_runs(tmp_path, monkeypatch, nodes, iterations):
    monkeypatch.setattr(ort, "_MOST_EVENTS", 550)
    names = [f"node{number}" for number in range(nodes)]
    layers = profiled(tmp_path, names)
    assert [layer["name"] for layer in layers] == names
    assert {len(layer["samples_ms"]) for layer in layers} == {iterations}
    assert np.sum([layer["samples_ms"] for layer in layers], 0).all()  # Each run has its events.


def test_odd_names_come_through_the_profile(tmp_path):
    names = ["two\nlines", "层", "}},", "]"]
    assert [layer["name"] for layer in profiled(tmp_path, names)] == names


def test_a_profile_that_is_cut_short_is_an_error(tmp_path):
    profiled(tmp_path, ["only"])
    path = next(tmp_path.glob("profile*.json"))
    path.write_text(path.read_text().rpartition('"args"')[0])
    with pytest.raises(StepError, match="cut short"):
        ort.read_profile(path)
