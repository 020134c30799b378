import pytest

from results.check.runs import accept_run, check_store
from tests.support.nights import judged, measured, noisy, write


def night(ms, run, host="a", machine="m1", **columns):
    """A Jetson's row, whose unit only its machine tells."""
    place = {"device": f"{host}/gpu0", "host": host, "machine_id": machine}
    return measured(ms, run, **{**place, "kind": "gpu", "device_model": "Orin NX", **columns})


def pods(levels, cards, **columns):
    """One night for each level, under a new name each night."""
    nights = enumerate(zip(noisy(levels, 0.002, 0), cards, strict=True), 1)
    return [night(ms, run, f"pod-{run}", card, **columns) for run, (ms, card) in nights]


def only(**options):
    status, [record] = judged(**options)
    return status, record["verdict"], record["nights"], "another unit" in (record["reason"] or "")


@pytest.mark.parametrize(("last", "verdict"), [(1.3, "steady"), (1.5, "regression")])
def test_boards_of_one_name_have_a_history_each(last, verdict):
    fast = [night(1, run, "ubuntu", "m1") for run in range(1, 13, 2)]
    slow = [night(1.3, run, "ubuntu", "m2") for run in range(2, 12, 2)]
    write(*fast, *slow, night(last, 12, "ubuntu", "m2"))
    assert only()[1:] == (verdict, 5, False)


def test_accepting_one_board_hides_nothing_of_its_namesake():
    write(*(night(1, run, "ubuntu", f"m{run % 2}") for run in range(1, 12)))
    accept_run(write().path, "run11")
    write(night(1.3, 12, "ubuntu", "m0"))
    assert only() == (3, "regression", 5, False)


@pytest.mark.parametrize(
    ("campaign", "expected"),
    [("c", (3, "regression", 2, True)), ("d", (1, "unjudged", None, False))],
)
def test_other_hardware_of_the_same_name_is_history_only_within_a_campaign(campaign, expected):
    other = {"machine": "m2", "device_model": "Orin Nano", "campaign": campaign}
    write(night(1, 1), night(1, 2), night(3, 3, **other))
    assert only() == expected


@pytest.mark.parametrize(("last", "expected"), [(1, (0, "steady")), (1.06, (3, "regression"))])
def test_a_renamed_machine_keeps_its_history(last, expected):
    write(*pods([1] * 12 + [last], ["m1"] * 13))
    assert only() == (*expected, 12, False)
    assert not check_store(write().path).dropped


def test_a_regression_is_dated_and_explained_across_names():
    rows = pods([1] * 6 + [1.3] * 2, ["m1"] * 8, driver_version="550")
    write(*rows[:6], *(row | {"driver_version": "580"} for row in rows[6:]))
    [record] = judged()[1]
    assert (record["last_good"], record["since"]) == ("run6", "run7")
    assert record["changed"] == "the driver 550 to 580"


@pytest.mark.parametrize(
    ("last", "expected"), [(1, (0, "steady")), (1.06, (0, "unclear")), (1.3, (3, "regression"))]
)
@pytest.mark.parametrize("options", [{}, {"baseline": "run12"}])
def test_another_card_is_compared_with_allowance_and_says_so(last, expected, options):
    write(*pods([1] * 12 + [last], ["m1"] * 12 + ["m2"]))
    status, verdict, _, said = only(**options)
    assert (status, verdict, said) == (*expected, True)


def test_many_cards_show_how_little_they_differ(cli):
    write(*pods([1] * 12 + [1.06] * 2, [f"m{n}" for n in range(14)]))
    assert only() == (3, "regression", 12, True)
    assert "1 series was compared with other units" in cli("check").out


def test_an_acceptance_holds_for_the_other_nodes_of_a_pool():
    levels = [1] * 18 + [1.3] * 2
    write(*(night(ms, run, f"n{run % 3}", f"m{run % 3}") for run, ms in enumerate(levels, 1)))
    assert only() == (3, "regression", 6, False)
    accept_run(write().path, "run19")
    assert only() == (0, "steady", 1, True)


def test_a_like_host_that_was_always_there_does_not_stand_in_for_a_missing_one():
    both = [night(1, run, host, host) for run in (1, 2) for host in "ab"]
    write(*both, night(1, 3, "b", "b"))
    status, records = judged()
    verdicts = [(record["device"], record["verdict"]) for record in records]
    assert (status, verdicts) == (1, [("a/gpu0", "absent"), ("b/gpu0", "steady")])
    write(night(1, 4, "b", "b"), night(1, 4, "c", "c"))
    assert judged()[0] == 0


def test_a_pod_on_other_hardware_is_not_green():
    write(*pods([1, 1], ["m1", "m2"]), night(1, 3, "pod-3", "m3", device_model="Orin Nano"))
    assert judged()[0] == 1


def test_rows_of_older_releases_are_history():
    old = [night(1, run, machine=None) for run in range(1, 7)]
    write(*old, night(1.3, 7, power_limit_w=300, power_mode="300W"))
    assert only() == (3, "regression", 6, False)


def test_a_lower_power_limit_is_a_regression_until_it_is_accepted():
    capped = {"power_limit_w": 300, "power_mode": "300W"}
    write(night(1, 1, machine=None), night(1, 2, power_limit_w=700), night(1.4, 3, **capped))
    status, [record] = judged()
    assert status == 3 and "the power limit in W 700 to 300" in record["changed"]
    store = write(night(1.4, 4, **capped))
    assert only()[:2] == (3, "regression")
    write(night(1, 5, power_limit_w=700))
    assert only() == (0, "steady", 2, False)
    accept_run(store.path, "run4")
    write(night(1.4, 6, **capped))
    assert only() == (0, "steady", 1, False)


def test_nights_at_a_lower_power_limit_hide_no_later_slowdown():
    limits = [(1.4, 300)] * 6 + [(1, 700), (1, 700), (1.3, 700)]
    write(*(night(ms, run, power_limit_w=w) for run, (ms, w) in enumerate(limits, 1)))
    assert [only(run=f"run{run}")[1] for run in (7, 8, 9)] == ["faster", "steady", "regression"]


@pytest.mark.parametrize(
    "change",
    [
        {"power_limit_w": 300, "power_mode": "300W"},
        {"clocks": "locked"},
        {"device_model": "Orin Nano", "machine": "m2"},
        {"device_model": "Orin Nano"},
        {"host": "b", "power_limit_w": 300},
        {"host": "b", "machine": "m2", "power_mode": "15W"},
        {"runtime": "other"},
    ],
)
def test_no_change_of_conditions_lets_a_slowdown_pass_beside_a_steady_series(change):
    write(*(night(1, run, "steady", "m0", model="other") for run in range(1, 5)))
    write(*(night(1, run, power_limit_w=700) for run in range(1, 4)))
    write(night(2, 4, **{"power_limit_w": 700} | change))
    assert judged()[0] and judged(baseline="run3")[0]


def test_of_two_nodes_named_by_address_only_the_one_that_left_is_absent():
    write(*(night(1, run, f"ubuntu@10.0.0.{n}", f"m{n}") for run in (1, 2, 3) for n in (1, 2)))
    for run in (4, 5):
        write(night(1, run, "ubuntu", "m2"))
        status, records = judged()
        verdicts = [(record["device"], record["verdict"]) for record in records]
        assert verdicts == [("ubuntu@10.0.0.1/gpu0", "absent"), ("ubuntu/gpu0", "steady")]
        assert status == 1
