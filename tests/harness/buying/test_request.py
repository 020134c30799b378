"""`procure` as a Python function."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from harness.buying.request import procure
from results.errors import InputError, NothingToDo
from tests.support.purchases import short_simulations as short_simulations
from tests.support.purchases import stock, timed

STORE = Path("trtfleet-store")


@pytest.fixture(autouse=True)
def store(cli):
    other = {"device": "b/gpu0", "device_model": "NVIDIA H100"}
    stock(timed(1), timed(4, 16), timed(0.5, **other), timed(2, model="n"))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        (
            {"model": "m", "rate": 2000, "p99": "20ms", "price": {"*H100*": 30000, "Card": 900}},
            "--model m --rate 2000 --p99 20ms --price *H100*=30000 --price Card=900",
        ),
        (
            {"sources": 40, "fps": {"m": 29.97, "n": 5}, "p99": {"m": 50}, "headroom": 0.3},
            "--sources 40 --fps m=29.97 --fps n=5 --p99 m=50ms --headroom 30%",
        ),
        (
            {"rate": np.int64(10), "where": "model=n", "price": [5, "Card=7"], "years": 1.5},
            "--rate 10 --where model=n --price 5 --price Card=7 --years 1.5",
        ),
        (
            {"model": ["m"], "rate": 9, "price": 5, "watts": 70, "electricity": 0.2},
            "--model m --rate 9 --price 5 --watts 70 --electricity 0.2",
        ),
        ({"rate": {"m": 10}, "configurations": True}, "--rate m=10 --configurations"),
        ({"rate": {"m": 10}, "p99": "1us"}, "--rate m=10 --p99 1us"),
    ],
)
def test_it_returns_what_the_command_prints_as_json(cli, capsys, options, flags):
    records = procure(STORE, **options)
    assert capsys.readouterr() == ("", "")
    assert records == cli("procure", *shlex.split(flags), "--format", "json").rows
    assert repr(records) == repr(json.loads(json.dumps(records)))


def test_a_number_with_three_decimals_is_not_ambiguous():
    [offer] = procure(STORE, rate={"n": 1.125}, p99=12.125, price=2.125, years=1.125)
    assert (offer["load_per_s"], offer["p99_limit_ms"], offer["total_cost"]) == (
        1.125,
        12.125,
        2.125,
    )


def test_a_file_may_be_named_by_a_string():
    Path("prices.csv").write_text("device,price_per_hour\nCard,$1.006\n")
    [offer] = procure(STORE, rate={"n": 10}, prices="prices.csv", years=1)
    assert offer["total_cost"] == pytest.approx(1.006 * 8760)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "give the load"),
        ({"rate": -1}, "not an amount"),
        ({"rate": float("nan")}, "not an amount"),
        ({"rate": 0}, "above 0"),
        ({"sources": 0, "fps": 30}, "a whole number"),
        ({"sources": 2.5, "fps": 30}, "a whole number"),
        ({"rate": 1, "price": {"Cart": 5}}, "Did you mean 'Card'"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(InputError, match=said):
        procure(STORE, model="m", **options)


def test_without_usable_rows_there_is_nothing_to_do():
    with pytest.raises(NothingToDo, match="no row matches"):
        procure(STORE, rate=1, where=["model=x"])
    stock(timed(1, model="x", device_model=None))
    with pytest.raises(NothingToDo, match="device's model is unknown"):
        procure(STORE, rate=1, where=["model=x"])
