"""A capacity row is judged and compared by its capacity, whatever batch its search chose."""

import json
from datetime import timedelta

import pytest

from harness.run.recheck import suspects_among
from results.check.runs import accept_run, check_store
from tests.support.nights import NEW, OLD, SIDES, judged, write
from tests.support.reports import Page, searched, timed

pytestmark = pytest.mark.usefixtures("cli")
BATCHES = [8, 32, 8, 16, 8]
STEADY = [searched(1000 + run, batch, run) for run, batch in enumerate(BATCHES, 1)]


@pytest.mark.parametrize(
    ("rate", "columns", "status", "verdict"),
    [
        (1000, {}, 0, "steady"),
        (1500, {}, 0, "faster"),
        (750, {}, 3, "regression"),
        (0, {}, 3, "regression"),
        (750, {"width": 0.5}, 1, "unclear"),
        (0, {"conditions": "shared"}, 1, "unclear"),
        (None, {}, 1, "absent"),
        (None, {"status": "failed"}, 3, "regression"),
        (1000, {"accuracy": "not comparable"}, 3, "regression"),
    ],
)
def test_a_night_and_a_pair_are_judged_by_capacity(cli, rate, columns, status, verdict):
    write(*STEADY, searched(rate, 64, 6, **columns))
    result = cli("check", "--format", "json")
    assert (result.status, json.loads(result.out)[0]["verdict"]) == (status, verdict)
    write(searched(1000, 8, 7, **OLD), searched(rate, 64, 7, **NEW | columns))
    found, [first, *_] = judged(**SIDES)
    assert (found, first["verdict"]) == (status, verdict)


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
@pytest.mark.parametrize("rate", [0, 750])
def test_a_fall_fails_from_the_second_night_until_it_is_accepted(cli, kind, rate):
    rows = [searched(1000 if run == 1 else rate, run, run, kind=kind) for run in range(1, 7)]
    store = write(*rows)
    assert all(judged(run=f"run{run}")[0] for run in range(2, 7))
    assert f"capacity {rate / 1000 - 1:+.1%}: {rate}" in cli("check").out
    accept_run(store.path, "run5")
    assert judged()[0] == 0


def test_nights_without_a_rate_do_not_hide_a_later_fall():
    write(*(searched(rate, 8, run) for run, rate in enumerate([0, 0, 1000, 1000, 500], 1)))
    verdicts = [judged(run=f"run{run}")[1][0]["verdict"] for run in range(2, 6)]
    assert verdicts == ["steady", "faster", "steady", "regression"]


@pytest.mark.parametrize(("first", "again", "status"), [(0, 1000, 0), (900, 1000, 0), (900, 0, 3)])
def test_rechecks_take_the_place_of_a_suspect_search(first, again, status):
    store = write(*STEADY, row := searched(first, 8, 6))
    assert list(suspects_among(check_store(store.path).findings)) == [row["series_id"]]
    for number in range(3):
        own = {"measurement_id": row["measurement_id"]}
        own["finished_at"] = row["finished_at"] + timedelta(minutes=number)
        store.append("rechecks", "run6", [searched(again, 16, 6) | own])
    assert judged(strict=True)[0] == status


def test_a_pod_keeps_its_history_whatever_batch_is_chosen():
    pods = [{"device": f"pod-{run}/gpu0", "machine_id": "m"} for run in range(3)]
    write(*(searched(500 if n == 2 else 1000, 2**n, n, **pods[n]) for n in range(3)))
    assert judged(run="run1")[0] == 0
    assert [found["verdict"] for found in judged()[1]] == ["regression"]


@pytest.fixture
def fleet():
    def on(host):
        return {"device": f"{host}/gpu0", "device_model": f"Card {host}"}

    write(
        *(timed(ms, 8, **on(host)) for host, ms in (("a", 4), ("b", 8))),
        searched(400, 4, 2, **on("b")),
        searched(1000, 8, 3, **on("a")),
        searched(2000, 32, 3, **on("b")),
        searched(975, 16, 3, **on("c")),
        searched(0, 1, 3, **on("d")),
        searched(9000, 8, 4, limit=50.0, **on("c")),
    )


def test_compare_sets_capacities_beside_each_other_only(cli, fleet):
    cells = json.loads(cli("compare", "--format", "json").out)
    found = {(c["capacity_limit_ms"], c["device"][0]): (c["ratio"], c["verdict"]) for c in cells}
    assert found == {
        (None, "a"): (None, None),
        (None, "b"): (pytest.approx(2), "slower"),
        (20, "b"): (None, None),
        (20, "a"): (pytest.approx(0.5), "slower"),
        (20, "c"): (pytest.approx(0.4875), "slower"),
        (20, "d"): (None, "slower"),
        (50, "c"): (None, None),
    }
    assert not any(cell["caveats"] for cell in cells if cell["ratio"])
    means = json.loads(
        cli("compare", "--summary", "--baseline", "device=a/gpu0", "--format", "json").out
    )
    assert [(m["measure"], m["candidate"][0], m["verdict"]) for m in means] == [
        ("latency", "b", "slower"),
        ("capacity", "b", "faster"),
        ("capacity", "c", "unclear"),
        ("capacity", "d", None),
    ]
    assert "2000/s ±1.0%" in cli("compare").out


def test_precisions_and_pools_are_compared_by_capacity(cli):
    units = [{"device": f"{host}/gpu0"} for host in "ab"]
    write(
        timed(1),
        *(searched(rate, 8, **unit) for rate, unit in zip((990, 1010), units, strict=True)),
        *(searched(3000, 32 * n, precision="fp16", **unit) for n, unit in enumerate(units, 1)),
    )
    _, base, cell = json.loads(cli("compare", "--format", "json").out)
    assert (cell["by"], cell["units"], cell["verdict"]) == ("precision", 2, "faster")
    assert (base["capacity_per_s"], cell["ratio"]) == pytest.approx((1000, 3), rel=0.001)


def test_the_report_ranks_capacities_apart(cli, fleet):
    assert cli("report").status == 0
    page = Page()
    assert "up to 2,000 requests/s within a p99 of 20 ms" in page.text("findings")
    assert "holds 50% of that" in page.text("findings") and "4.00 ms" in page.text("findings")
    assert "0.500\N{MULTIPLICATION SIGN}: slower" in page.text(
        "capacity"
    ) and "400" not in page.text("capacity")
    assert sorted(filter(None, (row["ms"] for row in page.data["rows"]))) == [4, 8]
    assert "capacity 20ms" not in page.text("devices") + page.text("matrix")


def test_a_report_of_capacity_alone_agrees_with_check(cli):
    write(*STEADY, searched(0, 1, 6))
    assert cli("report").status == 0
    assert "1 regression" in Page().text("findings") and "no load is served" in Page().text(
        "findings"
    )
    assert "regression: capacity -100.0%" in Page().text("capacity")
