"""The timings that a host keeps between builds. The fake's FAKE_LUCK names the kernels that win."""

import json
import sys
from dataclasses import replace

import pytest

from agents.cache import Cache
from agents.steps import engine_key, run_step
from agents.timings import build_with_timings, timings_key
from agents.worker.contract import Fault, Job, Outcome, Recipe, Target
from agents.worker.settings import Builder
from tests.support.commands import fake_gpu
from tests.support.jobs import for_worker


@pytest.fixture
def build(faked, convnet, monkeypatch):
    """Build a new engine, and return where its timings came from and its convolution's kernel."""
    first = for_worker(convnet, faked("8.6.0"), batch_sizes=2)

    def built(luck, builds=1, others=0, **recipe):
        monkeypatch.setenv("FAKE_LUCK", luck)
        card = fake_gpu(uuid=first.target.uuid, others=others)
        monkeypatch.setenv("FAKE_GPUS", json.dumps([card]))
        job = replace(first, recipe=replace(first.recipe, **recipe), builds=builds)
        Cache().forget(engine_key(job))
        outcome = run_step("build", job, sys.executable, 60)
        assert not outcome.error, outcome.log
        picked = json.loads(outcome.log.rpartition("picked")[2].splitlines()[0])
        return outcome.facts["timing_cache"], picked["Conv"]

    built.key = timings_key(first)
    return built


def test_later_builds_get_the_same_kernels_until_a_recheck_picks_others(build):
    assert build("unlucky") == ("new", "unlucky")
    assert build("rebuilt", builds=2, build="a") == ("none", "rebuilt")
    assert build("other") == ("reused", "unlucky")
    assert build("rechecked", build="b") == ("none", "rechecked")
    assert build("other") == ("reused", "rechecked")
    assert len(Cache().recall(build.key).bundle.files) == 1


def test_a_build_that_finds_only_other_models_timings_is_new(build):
    other = b'timings{"Einsum": "usual"}'
    Cache().revise(build.key, lambda _, folder: (folder / "0").write_bytes(other))
    assert build("shared", others=1) == ("new", "shared")
    assert build("unlucky") == ("new", "unlucky")
    assert build("other") == ("reused", "unlucky")
    [kept] = Cache().path(Cache().recall(build.key).bundle).iterdir()
    assert b"Einsum" in kept.read_bytes()


def test_timings_from_a_shared_gpu_are_not_kept(build):
    assert build("shared", others=1) == ("new", "shared")
    assert build("unlucky") == ("new", "unlucky")
    assert build("shared", others=1, build="recheck") == ("none", "shared")
    assert Cache().recall(build.key) is None


def test_the_users_own_cache_wins_and_is_not_kept(build, tmp_path):
    (tmp_path / "own").write_bytes(b'timings{"Conv": "mine"}')
    own = Cache().add_files({"timing.cache": tmp_path / "own"})
    build("first")
    before = Cache().recall(build.key)
    assert build("other", timing_cache=own.digest) == ("given", "mine")
    assert Cache().recall(build.key) == before


@pytest.mark.parametrize(("bad", "said"), [(b"?", "new"), (b"of another device", "reused")])
def test_a_bad_cache_costs_none_of_those_after_it(build, bad, said):
    def write(_, folder):
        (folder / "0").write_bytes(bad)
        (folder / "1").write_bytes(good)

    build("first")
    [kept] = Cache().path(Cache().recall(build.key).bundle).iterdir()
    good = kept.read_bytes()
    Cache().revise(build.key, write)
    assert build("other") == (said, "first")


@pytest.mark.parametrize("trouble", ["damaged", "refused", "fatal"])
def test_a_bad_cache_is_replaced(build, monkeypatch, trouble):
    content = b"?" if trouble == "refused" else b'timings{"Conv": "bad"}'
    cache = Cache()
    cache.revise(build.key, lambda _, folder: (folder / "0").write_bytes(content))
    if trouble == "damaged":
        (cache.path(cache.recall(build.key).bundle) / "0").write_bytes(content.title())
    monkeypatch.setenv("FAKE_TRIPS_OVER", "bad")
    assert build("good") == ("new", "good")
    [kept] = cache.path(cache.recall(build.key).bundle).iterdir()
    assert b"good" in kept.read_bytes()


JOB = Job(Target("gpu", "H100", "GPU-0", driver="580"), Recipe("tensorrt", "8.6.0", "m", "fp16"))


def test_builds_at_once_lose_no_timings_and_the_size_limit_holds(tmp_path):
    cache = Cache(tmp_path / "cache")

    def build(name, meanwhile=lambda: None):
        def in_worker(job):
            read = (cache.bundles / str(job.kept_timings)).glob("*")
            merged = "".join(path.read_text() for path in sorted(read))
            meanwhile()
            (output / "timing.cache").write_text(merged + name)
            return Outcome({"timing_cache": "new"})

        with cache.staging() as output:
            build_with_timings(cache, JOB, output, in_worker)
        kept = cache.path(cache.recall(timings_key(JOB)).bundle)
        return [path.read_text() for path in sorted(kept.iterdir())]

    assert build("a") == ["a"]
    assert build("b", meanwhile=lambda: build("c")) == ["ac", "ab"]
    assert build("d") == ["acabd"]
    cache.unpin()
    assert cache.eviction.prune(0)["kept_bytes"] == 0
    assert cache.recall(timings_key(JOB)) is None


def test_the_try_after_a_crash_goes_without_the_timings_and_others_keep_them(tmp_path):
    cache, seeded = Cache(tmp_path / "cache"), []
    cache.revise(timings_key(JOB), lambda _, folder: (folder / "0").write_text("timings"))

    def crash(job):
        seeded.append(bool(job.kept_timings))
        return Outcome(error="SIGSEGV", fault=Fault.CRASH)

    for model in ("m", "other", "m", "m"):
        job = replace(JOB, recipe=replace(JOB.recipe, model=model))
        assert build_with_timings(cache, job, tmp_path, crash).fault == Fault.CRASH
    assert seeded == [True, True, False, True]


def test_timings_are_shared_by_like_devices_and_settings_alone():
    def shares(target={}, **recipe):  # noqa: B006
        job = Job(replace(JOB.target, **target), replace(JOB.recipe, **recipe))
        return timings_key(job) == timings_key(JOB)

    assert shares({"uuid": "GPU-1"}, model="retrained", builder=Builder(fp32_nodes=("norm",)))
    for target in ({"model": "L4"}, {"power_mode": "300W"}, {"driver": "590"}, {"clocks": "max"}):
        assert not shares(target)
    assert not shares(backend_version="8.6.1")
    assert not shares(builder=Builder(optimization_level=0))
