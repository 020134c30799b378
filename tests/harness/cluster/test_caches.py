"""The `cache` commands on this host's own cache, which need no Ray."""

import os
from pathlib import Path

import pytest

from agents.cache import Cache
from tests.support.rows import row, store_with


@pytest.fixture
def stored(cli, monkeypatch, tmp_path):
    """Two rows of one cached model. Only the engine of the fp16 row is cached too."""

    def cached(name):
        Path(name).write_text(name)
        return Cache().add_files({name: Path(name)}).digest

    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    shared = {"graph_hash": cached("model.onnx"), "host": "far"}
    store_with(
        Path("trtfleet-store"),
        row(precision="fp16", engine_hash=cached("engine.plan"), **shared),
        row(precision="int8", engine_hash="gone", **shared),
        row(precision="fp8", status="skipped", medians=None),
    )


def test_the_selected_engine_is_exported_with_its_model(cli, stored):
    result = cli("cache", "export", "--where", "precision=fp16", "--out", "out")
    assert (result.status, result.out.split()) == (0, ["out/model.onnx", "out/engine.plan"])
    assert Path("out/engine.plan").read_text() == "engine.plan"


def test_the_kernels_of_the_latest_driver_are_exported_too(cli, stored):
    engine = Cache().add_files({"engine.plan": Path("engine.plan")}).digest
    for age, driver in enumerate(["590.10", "580.00"]):
        kernels = Cache().kernels / f"{engine}-{driver}"
        kernels.write_bytes(bytes(32) + driver.encode())
        os.utime(kernels, (9 - age, 9 - age))
    cli("cache", "export", "--where", "precision=fp16", "--out", "out")
    assert Path("out/runtime.cache").read_text() == "590.10"


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--out out", 2, "2 engines. Pick one with --where:\n  model=m,device=a/gpu0,"),
        ("--out out --where precision=fp8", 1, "no row with an engine"),
        ("--out out --where precision=int8", 1, "holds the engine. If far is another machine"),
        ("--out . --where precision=fp16", 2, "is not empty"),
    ],
)
def test_an_export_that_cannot_be_made_is_explained(cli, stored, flags, status, words):
    result = cli("cache", "export", *flags.split())
    assert result.status == status and words in result.err


def test_pruning_frees_what_was_listed(cli, stored):
    Cache().unpin()
    listed = cli("cache", "list", "--format", "json").rows
    [pruned] = cli("cache", "prune", "--max-size", "0", "--format", "json").rows
    assert len(listed) == 2 and pruned["freed_bytes"] == sum(entry["bytes"] for entry in listed)
    assert cli("cache", "list", "--format", "json").rows == []


def test_a_limit_is_set_kept_and_reset(cli, stored):
    def limit(*size):
        [found] = cli("cache", "limit", *size, "--format", "json").rows
        return found["limit_bytes"], found["used_bytes"]

    Cache().unpin()
    default, used = limit()
    assert 0 < default <= 50e9 and used == len("model.onnxengine.plan")
    assert limit("15B") == limit() == (15, len("engine.plan"))
    assert limit("default")[0] == default
    assert "write a size with its unit" in cli("cache", "limit", "20").err
