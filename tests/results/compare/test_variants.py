"""Rows that are not the same work, and the views of several models."""

from pathlib import Path

import pytest

from tests.support.rows import row, store_of_runs

STORE = Path("trtfleet-store")


def at(ms, **columns):
    return row((ms, ms * 1.001, ms / 1.001), **columns)


def cells(cli, *flags):
    return [
        (c["candidate"], c["work"], c["median_ms"] and round(c["median_ms"], 2), c["verdict"])
        for c in cli("compare", "--format", "json", *flags).rows
    ]


@pytest.mark.parametrize("other", [{"device": "b/gpu0"}, {"precision": "fp16"}, {}])
def test_two_files_of_one_name_get_no_ratio_and_both_stay(cli, other):
    store_of_runs(STORE, at(2, model_hash="aaaa"), at(1, model_hash="bbbb", run=2, **other))
    assert [cell[1:] for cell in cells(cli)] == [("file aaaa", 2, None), ("file bbbb", 1, None)]
    shown = cli("compare").out
    assert "0.500x" not in shown and "file aaaa" in shown and "--by model" in shown


def test_two_files_of_one_name_are_compared_by_model(cli):
    store_of_runs(STORE, at(2, model_hash="aaaa"), at(1, model_hash="bbbb", run=2))
    expected = [("m file aaaa", None, 2, None), ("m file bbbb", None, 1, "faster")]
    assert cells(cli, "--by", "model") == cells(cli, "--baseline", "model_hash=a*") == expected


def test_a_model_retrained_every_night_shows_its_last_files_and_says_so(cli):
    store_of_runs(STORE, *(at(n, model_hash=f"h{n}", run=n) for n in range(1, 9)))
    assert [cell[2] for cell in cells(cli, "--by", "device")] == [4, 5, 6, 7, 8]
    assert "left out (3)" in cli("compare").err
    assert cells(cli, "--baseline", "model_hash=h1")[0] == ("m file h1", None, 1, None)


@pytest.mark.parametrize(
    ("later", "work"),
    [
        ({"timing": '{"streams": 4}'}, "streams=4"),
        ({"timing": '{"preset": "sustained"}'}, "sustained"),
        ({"timing": '{"seconds": 60}'}, "sustained"),
        ({"timing": '{"cuda_graph": false}'}, "cuda_graph=false"),
        ({"timing": '{"cold_l2": true, "idle_s": 0.5}'}, "idle_s=0.5 cold_l2=true"),
        ({"builder": '{"optimization_level": 0}'}, "optimization_level=0"),
        ({"max_shapes": "x:64x4"}, "max=64x4"),
        ({"input_values": '{"steps": [9]}'}, None),
    ],
)
def test_a_later_run_with_other_settings_replaces_nothing(cli, later, work):
    half = {"precision": "fp16"}
    store_of_runs(STORE, at(2), at(1, **half), at(3, run=2, **half, **later))
    plain = [("fp32", None, 2, None), ("fp16", None, 1, "faster")]
    assert cells(cli) == [*plain, ("fp16", work, 3, None)]


def test_a_later_run_of_the_same_work_does_replace(cli):
    store_of_runs(STORE, at(2, timing="{}"), at(1, run=2, timing='{"preset": "quick"}'))
    assert cells(cli, "--by", "device") == [("a/gpu0", None, 1, None)]


@pytest.mark.parametrize(
    ("status", "before"), [("planned", "ok"), ("skipped", "ok"), ("planned", "failed")]
)
def test_what_a_run_never_measured_replaces_nothing(cli, status, before):
    store = store_of_runs(
        STORE, at(2), at(1, run=2) if before == "ok" else row(None, 2, status=before)
    )
    plan = row(None, 3, status=status)
    store.append("plans", "run3", [{k: plan[k] for k in plan.keys() - {"attempt", "finished_at"}}])
    [cell] = cli("compare", "--by", "device", "--format", "json").rows
    assert (cell["run_id"], cell["status"]) == ("run2", before)
    assert len(cells(cli, "--by", "run")) == 3


def test_a_log_is_matched_with_the_latest_file_under_its_own_load(cli):
    log = {"device": "imported/gpu0", "run": 3}
    store_of_runs(
        STORE,
        at(8, model_hash="old"),
        at(2, model_hash="new", run=2),
        at(1, imported_from="a.log", timing='{"cuda_graph": false}', **log),
        at(3, imported_from="b.log", timing='{"streams": 4}', **log),
    )
    ratios = [cell["ratio"] for cell in cli("compare", "--format", "json").rows]
    assert ratios == [None, None, pytest.approx(0.5), None]


def fleet():
    return [
        at(
            ms * slowness * batch,
            model=model,
            device=device,
            device_model=device.upper(),
            batch=batch,
            shapes=f"x:{batch}x{ms}",
        )
        for model, ms in (("bert", 2), ("vit", 3))
        for device, slowness in (("l4", 1), ("t4", 2), ("a2", 3), ("p4", 4))
        for batch in (8, 1)
    ]


def test_several_models_open_with_one_table_against_devices_and_its_summary(cli):
    store_of_runs(STORE, *fleet())
    first, rest = cli("compare").out.split("Geometric mean")
    assert first.startswith("Models against devices") and first.count("─\n") == 1
    assert (
        all(text in first for text in ("bert", "vit", "P4", "1x2", "12.00")) and "8x2" not in first
    )
    assert rest.index("4.00x") < rest.index("Every case") < rest.index("8x2")
    assert cli("compare", "--by", "device_model").out == cli("compare").out


def test_a_device_that_ran_only_another_case_is_still_in_the_first_table(cli):
    store_of_runs(STORE, *fleet(), at(7, model="vit", device="orin", precision="int8"))
    assert "7.000" in cli("compare").out.split("Geometric mean")[0]


def test_models_meet_at_their_batch_size(cli):
    store_of_runs(STORE, *fleet())
    found = cli("compare", "--by", "model", "--where", "device=l4", "--format", "json").rows
    assert [(cell["batch"], cell["candidate"], cell["verdict"]) for cell in found] == [
        (8, "bert", None),
        (8, "vit", "slower"),
        (1, "bert", None),
        (1, "vit", "slower"),
    ]
    assert (found[1]["ratio"], found[1]["caveats"]) == (
        pytest.approx(1.5),
        "the inputs' shapes differ",
    )
    assert cells(cli, "--baseline", "model=vit")[0][3] == "faster"


def test_a_run_with_fewer_threads_replaces_nothing(cli):
    int8 = {"precision": "int8"}
    fewer = at(5, threads=1, run=2, **int8)
    store_of_runs(STORE, at(1, threads=8), at(0.5, threads=8, **int8), fewer)
    assert cells(cli)[1:] == [("int8", None, 0.5, "faster"), ("int8", "threads=1", 5, None)]


def test_a_shared_row_replaces_no_clean_one(cli):
    nights = [at(2), at(1, run=2), at(3, run=3, conditions="shared")]
    store_of_runs(STORE, *nights, at(1.5, run=2, precision="fp16"))
    assert cells(cli) == [("fp32", None, 1, None), ("fp16", None, 1.5, "slower")]
