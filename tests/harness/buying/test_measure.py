"""What `procure --measure` chooses to run."""

import json
from pathlib import Path

import pytest

from harness.buying.measure import campaign_of, in_rounds, within_reach
from harness.buying.request import PurchaseOptions, recommend
from harness.planning.jobs import plan_jobs
from harness.planning.resolve import resolve_models
from results.errors import InputError, NothingToDo
from tests.support import models
from tests.support.jobs import gpu, host
from tests.support.purchases import capacity, stock, timed


def to_measure(**options):
    return recommend(
        Path("trtfleet-store"), PurchaseOptions(**options), None, None, False
    ).to_measure


def of_file(ms, name, batch=1, **columns):
    files = json.dumps({"onnx": f"{name}.onnx"})
    return timed(ms, batch, shapes=f"x:{batch}x64", model_files=files, model_hash=name, **columns)


def test_only_devices_that_could_win_are_measured(cli):
    times = {"Best": 1, "Near": 1.3, "Far": 9, "Unpriced": 1}
    stock(*(timed(ms, device=f"{n}/gpu0", device_model=n) for n, ms in times.items()))
    runs = to_measure(rate=4000, price={"Best": 1, "Near": 1, "Far": 1})
    assert {run.row["device_model"] for run in runs} == {"Best", "Near"}


def test_one_campaign_has_each_devices_runs_of_the_latest_export(cli):
    models.dense("new.onnx")
    stale = [of_file(1, "old", batch, device="b/gpu0", device_model="B") for batch in (1, 2)]
    stock(*stale, of_file(1, "new", run=2, device_model="A"))
    campaign = campaign_of(to_measure(rate=100, price=1), ())
    cards = host(gpu(model="A"), gpu("gpu1", "B"))
    planned = [
        (job.places[0].device.device_model, job.model.spec.paced.fps, len(job.measurements))
        for job in plan_jobs(campaign, resolve_models(campaign), [cards])
    ]
    assert planned == [("A", 100, 1), ("B", None, 2)]


def test_a_limit_asks_for_one_search_in_each_precision_that_could_win(cli):
    models.dense("m.onnx")
    times = {"fp16": 1, "fp32": 1.5, "bf16": 9}
    stock(*(of_file(ms, "m", 32, precision=p) for p, ms in times.items()))
    campaign = campaign_of(to_measure(rate=120_000, p99="0.02s", price=1), ())
    planned = [
        [job.columns(one)[c] for c in ("precision", "capacity_limit_ms", "request_shapes")]
        for job in plan_jobs(campaign, resolve_models(campaign), [host(gpu(model="Card"))])
        for one in job.measurements
    ]
    assert planned == [["fp16", 20, "x:1x64"], ["fp32", 20, "x:1x64"]]


def rounds(**options):
    """Return the jobs of each campaign."""
    campaigns = (campaign_of(runs, ()) for runs in in_rounds(to_measure(price=1, **options)))
    return [plan_jobs(c, resolve_models(c), [host(gpu(model="Card"))]) for c in campaigns]


def work(jobs, model):
    return [
        ([job.columns(one)["batch"] for one in job.measurements], spec.energy, spec.timing.seconds)
        for job in jobs
        if (spec := job.model.spec).name == model
    ]


def test_a_batch_that_several_runs_want_is_timed_once_for_all_of_them(cli):
    models.dense("m.onnx")
    stock(of_file(3, "m", profile="auto", p99_ms=None), of_file(7, "m", 2, profile="auto"))
    stock(of_file(1, "m", model="n", run=2))
    [jobs] = rounds(sources=100, fps={"m": 30, "n": 30}, frame_p99=40, electricity=1, watts=9)
    assert work(jobs, "m") == [([1, 2, 4], True, 1)]


@pytest.mark.parametrize(("limit", "largest"), [(3, 2), (20, 8), (500, 32)])
def test_a_loose_limit_gets_its_larger_batches_in_one_go(cli, limit, largest):
    stock(of_file(1, "m"), of_file(1, "m", model="n"))
    runs = to_measure(sources=100, fps={"m": 30, "n": 30}, p99=limit)
    assert [run.batches[-1] for run in runs] == [largest, largest]


def test_two_capacities_ask_for_one_engine_to_time_their_batches(cli):
    models.dense("m.onnx")
    files = {"model_files": '{"onnx": "m.onnx"}', "request_shapes": "x:1x64"}
    held = [capacity(900, n, n, shapes=f"x:{n}x64", model="n", **files) for n in (4, 6)]
    stock(of_file(1, "m"), *held)
    [jobs] = rounds(sources=100, fps={"m": 30, "n": 30}, frame_p99=30)
    assert work(jobs, "n") == [([1, 2, 4, 6], False, None)]


def test_searches_with_other_builder_settings_do_not_share_a_row(cli):
    models.dense("m.onnx")
    builders = ("{}", '{"optimization_level": 5}')
    stock(*(of_file(1, "m", builder=builder, run=i) for i, builder in enumerate(builders)))
    found = rounds(rate=5000, p99=20)
    assert [[job.model.spec.builder.optimization_level for job in jobs] for jobs in found] == [
        [None],
        [5],
    ]


def test_a_device_that_is_elsewhere_does_not_stop_the_others(cli):
    stock(of_file(1, "m", device_model="A"), of_file(1, "m", device="b/gpu0", device_model="B"))
    runs, here = to_measure(rate=100), [gpu(model="A").record()]
    with pytest.raises(NothingToDo, match=r"m\.onnx is not there.*matches device_model=B"):
        within_reach(runs, here)
    models.dense("m.onnx")
    assert [run.row["device_model"] for run in within_reach(runs, here)] == ["A"]


def test_a_model_that_had_samples_needs_them_again(cli):
    stock(of_file(1, "m", input_data="samples"))
    with pytest.raises(InputError, match="--samples m=FOLDER"):
        campaign_of(to_measure(rate=100), ["other=x"])


@pytest.mark.parametrize(
    ("flags", "said"), [("--measure --run run1", "--where"), ("--samples x", "need --measure")]
)
def test_flags_that_do_not_go_together(cli, flags, said):
    result = cli("procure", "--rate", 1, *flags.split())
    assert result.status == 2 and said in result.err


def test_a_device_that_throttles_is_paced_in_a_sustained_run(cli):
    models.dense("m.onnx")
    stock(of_file(1.5, "m", timing='{"preset": "sustained"}'), of_file(1, "m", run=2))
    campaign = campaign_of(to_measure(rate=100, price=1), ())
    [job] = plan_jobs(campaign, resolve_models(campaign), [host(gpu(model="Card"))])
    assert (job.model.spec.timing.preset, job.model.spec.paced.fps) == ("sustained", 100)
