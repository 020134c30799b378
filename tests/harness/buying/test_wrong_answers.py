"""Rows and prices from which a plausible but wrong purchase could be read."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.purchases import on_jetson, paced, stock, timed
from tests.support.purchases import short_simulations as short_simulations

DEAR = {"device": "b/gpu0", "device_model": "Dear"}
PRICES = "--rate 4000 --price Card=100 --price Dear=300"
UNTIMED = dict.fromkeys(("median_ms", "mean_ms", "p99_ms", "samples_per_s"))
SUSTAINED = {"timing": json.dumps({"preset": "sustained", "seconds": 120})}


@pytest.fixture
def ask(cli):
    return lambda line: cli("procure", *shlex.split(line), "--format", "json").rows


@pytest.fixture
def headline(cli):
    return lambda line: " ".join(cli("procure", *shlex.split(line)).out.split("\n\n")[0].split())


@pytest.mark.parametrize(
    "columns",
    [
        {"status": "failed", "fault": "lost", "reason": "the deadline passed", **UNTIMED},
        {"model_hash": "old"},
        {"model_hash": "old", "status": "inaccurate"},
        {"model_hash": "old", "status": "failed", "fault": "unsupported", **UNTIMED},
        {"conditions": "shared", "p99_ms": 90},
    ],
)
def test_a_device_without_a_good_row_is_not_judged(ask, headline, columns):
    stock(timed(1, **columns), timed(1, run=2, model_hash="new", **DEAR))
    line = f"{PRICES} --p99 50"
    assert [offer["verdict"] for offer in ask(line)] == ["best", "not judged"]
    assert "perhaps cheaper: Card." in headline(line)


def test_a_lost_configuration_is_named_beside_a_slower_one(headline):
    lost = timed(1, precision="fp16", status="failed", fault="lost", **UNTIMED)
    stock(timed(4), lost, timed(1, **DEAR))
    assert "might save units: Card." in headline(PRICES)


def test_a_newer_file_that_fails_is_not_taken_for_an_outdated_one(ask):
    failed = timed(1, run=2, model_hash="new", status="failed", fault="unsupported", **UNTIMED)
    stock(timed(1, model_hash="old", **DEAR), failed)
    assert [offer["verdict"] for offer in ask(PRICES)] == ["best", "cannot serve"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (timed(1, precision="fp16"), {}, True),
        (timed(5, precision="fp16"), {}, False),
        (timed(1, profile="other"), {}, False),
        (timed(1), {"conditions": "shared"}, True),
    ],
)
def test_a_loser_is_named_if_a_good_row_might_save_units(headline, old, new, named):
    now = {"run": 2, "model_hash": "new"}
    stock(old | {"model_hash": "old"}, timed(4, **now, **new), timed(1, **now, **DEAR))
    assert ("might save units: Card." in headline(PRICES)) == named


@pytest.mark.parametrize("device", ["a/gpu0", "a/gpu1"])
def test_a_shared_night_replaces_no_clean_one(ask, device):
    shared = timed(30, run=11, conditions="shared", device=device)
    stock(*(timed(1, run=run) for run in range(1, 11)), shared)
    assert ask("--rate 4000")[0]["units"] == 5


@pytest.mark.parametrize("burst", [{}, {"device": "a/gpu1"}, {"profile": "other"}])
def test_a_burst_does_not_hide_throttling(ask, burst):
    stock(timed(1.5, **SUSTAINED), timed(1, run=2, **burst))
    assert ask("--rate 6400")[0]["units"] == 12


def test_a_new_export_does_not_hide_throttling(ask):
    old = [timed(1, model_hash="old"), timed(1.5, run=2, model_hash="old", **SUSTAINED)]
    stock(*old, timed(1, run=3, model_hash="new"))
    assert ask("--rate 6400")[0]["units"] == 12


def test_a_slow_engine_does_not_hide_drift(ask):
    hot = timed(1.5, drift_pct=50, **SUSTAINED)
    stock(hot, timed(1.9, run=2, profile="wide"), timed(1, 2, run=3))
    assert ask("--rate 6400")[0]["units"] == 6


def test_a_burst_keeps_the_failure_and_the_power_of_a_sustained_run(ask):
    stock(timed(1.5, load_power_w=300, **SUSTAINED, **paced(10, 80)), timed(1, run=2))
    [offer] = ask("--sources 40 --fps 30 --p99 20 --watts 50")
    assert (offer["units"], offer["watts"]) == (5, 1500)


def test_only_a_sustained_run_confirms_a_device_that_throttles(ask):
    load, line = paced(10, 2), "--sources 40 --fps 30 --p99 3"
    stock(timed(1.5, **SUSTAINED), timed(1, run=2, **load))
    [offer] = ask(line)
    assert offer["basis"] == "estimate" and offer["units"] > 4
    assert "--capacity 3ms" in offer["to_measure"]
    stock(timed(1.5, run=3, **SUSTAINED, **load), timed(1, run=4))
    assert [(o["basis"], o["units"]) for o in ask(line)] == [("measured", 4)]


def test_a_length_that_grows_with_the_batch_is_another_size(cli):
    stock(timed(1, shapes="x:1x128"), timed(3, 2, shapes="x:2x256"))
    assert "several input sizes" in cli("procure", "--rate", 4000).err


def test_throttling_slows_the_other_batches_too(ask):
    stock(timed(1), timed(1.5, run=2, **SUSTAINED), timed(1, 2, run=3))
    [offer] = ask("--rate 6400")
    assert (offer["units"], offer["batch"]) == (6, 2) and "raised by 50%" in offer["caveats"]


@pytest.mark.parametrize(
    ("column", "values", "names"),
    [
        ("memory_gb", (16, 8), ["Card (16GB)", "Card (8GB)"]),
        ("memory_gb", (24, 22.5), ["Card"]),  # With ECC and without.
        ("power_limit_w", (140, 60), ["Card (140W)", "Card (60W)"]),
        ("power_limit_w", (140, None), ["Card"]),
    ],
)
def test_cards_of_one_name_may_be_several_products(ask, column, values, names):
    stock(*(timed(i + 1, device=f"h{i}/gpu0", **{column: v}) for i, v in enumerate(values)))
    assert [offer["device_model"] for offer in ask("--rate 4000")] == names


def test_a_variant_keeps_its_name_and_price_under_a_selector(cli, ask):
    stock(timed(1, memory_gb=16), timed(2, memory_gb=8, device="b/gpu0"))
    [offer] = ask("--rate 4000 --price 16GB=500 --price 'Card 8GB=300' --where device=b/gpu0")
    assert (offer["device_model"], offer["total_cost"]) == ("Card (8GB)", 3000)
    assert "could be" in cli("procure", "--rate", 1, "--price", "Card=5").err


@pytest.mark.parametrize(("gb", "mb", "units"), [(8, 3700, 2), (7.4, 3700, 2), (8, 2500, 1)])
def test_a_jetson_keeps_memory_for_its_system(ask, gb, mb, units):
    stock(*(on_jetson(1, model=model, memory_gb=gb, memory_mb=mb) for model in "mn"))
    assert ask("--model m --model n --rate 10")[0]["units"] == units


def test_no_winner_is_named_while_a_missing_cost_could_reverse_the_order(ask, headline):
    stock(timed(1, load_power_w=500))
    line = "--rate 1000 --price 20000 --price-per-hour 1 --years 3"
    offers = ask(line)
    assert [(o["verdict"], o["break_even_cost"]) for o in offers] == [
        ("undecided", None),
        ("undecided", 2 * 6280),
    ]
    said = headline(line)
    assert "in all" not in said
    assert "a host costs over 6,280" in said and "a kWh costs over 0.48" in said
    line += " --host-price 1000 --electricity 0.1"
    assert "a host draws over 1,509 W" in headline(line)
    assert "Estimate: buy 2 x Card" in headline(f"{line} --host-watts 100")
    assert "Estimate: rent 2 x Card" in headline("--rate 1000 --price 30000 --price-per-hour 1")


@pytest.mark.parametrize("watts", [70, None])
def test_a_hosts_electricity_could_reverse_the_order(ask, watts):
    stock(timed(1, load_power_w=watts), on_jetson(4, load_power_w=40))
    line = "--rate 800 --price Card=1000 --host-price Card=900 --price Jetson=500"
    assert [offer["verdict"] for offer in ask(line)] == ["undecided"] * 2
    assert ask(f"{line} --electricity 0")[0]["verdict"] == "best"


def test_a_missing_cost_that_only_widens_the_gap_leaves_a_winner(ask):
    stock(timed(1, load_power_w=100), timed(2, load_power_w=100, **DEAR))
    assert [offer["verdict"] for offer in ask(PRICES)] == ["best", "lost"]


def test_the_models_of_one_source_stay_on_one_unit(ask):
    stock(timed(12, model="detector"), timed(1, model="classifier"))
    cameras = "--sources 40 --fps detector=30 --fps classifier=90"
    # Apart, 20 units would detect and 5 classify. Together, one unit takes one camera.
    assert [(r["units"], r["model_units"]) for r in ask(cameras)] == [(40, 40)] * 2
    detector, _ = ask("--sources 40 --fps detector=60 --fps classifier=200")
    assert detector["verdict"] == "cannot serve" and "one unit" in detector["reason"]


def test_spares_are_paid_for_but_draw_no_power(ask):
    stock(timed(1, load_power_w=100))
    [offer] = ask("--rate 4000 --price 10 --host-price 5 --spares 2")
    assert [offer[key] for key in ("units", "spares", "total_cost", "watts")] == [7, 2, 105, 500]


def test_a_device_that_is_not_owned_enters_marked(cli, ask, headline):
    stock(timed(1))
    line = "--rate 4000 --p99 20 --price 10 --claimed-rate L40S=2500"
    assert "--claimed-by" in cli("procure", *line.split()).err
    line += " --claimed-by https://example.com/?a=b"
    claimed, measured = ask(line)
    assert (claimed["basis"], claimed["units"], claimed["to_measure"]) == ("claimed", 2, None)
    assert (claimed["claimed_by"], measured["claimed_by"]) == ("https://example.com/?a=b", None)
    assert "Claimed: buy 2 x L40S" in headline(line) and "Runner-up: buy 6 x Card" in headline(line)
    assert "claimed by https" in cli("procure", *line.split(), "--details").out
    assert "is in the store" in cli("procure", *line.replace("L40S", "card").split()).err


def test_the_answer_fits_a_screen_and_the_memo_a_page(cli):
    stock(*(timed(n, device=f"h{n}/gpu0", device_model=f"Card {n}") for n in range(1, 10)))
    Path("prices.csv").write_text("device,price\n*,1000\n")
    flags = ["procure", "--rate", 4000, "--prices", "prices.csv"]
    screen, memo = cli(*flags).out, cli(*flags, "--format", "markdown").out
    assert len(screen.splitlines()) <= 24 and "4 more offers" in screen
    assert len(memo.splitlines()) <= 40 and max(map(len, memo.splitlines())) < 200
    assert "Card 9" in cli(*flags, "--details").out
