import json
import re
import shlex
from pathlib import Path

import pytest

from harness.campaign.campaign import validate
from results.procure.load import product_name
from tests.support.purchases import full_simulations as full_simulations
from tests.support.purchases import on_jetson, paced, stock, timed, whole_module
from tests.support.purchases import short_simulations as short_simulations

DOCS = Path(__file__).parents[3] / "docs" / "buying.md"


@pytest.fixture
def ask(cli):
    return lambda line: cli("procure", *shlex.split(line), "--format", "json").rows


def test_the_costs_of_a_card_and_of_a_board(ask):
    card, board = {"device_model": "Card A"}, {"module": "Board B"}
    stock(
        timed(2, h2d_ms=0.2, d2h_ms=0.05, **card),
        timed(10, 8, h2d_ms=1.6, d2h_ms=0.4, **card),
        on_jetson(5, load_power_w=30, **board),
        *whole_module(5, 20, load_power_w=40, **board),
    )
    Path("prices.csv").write_text(re.findall(r"```csv\n(.*?)```", DOCS.read_text(), re.S)[0])
    line = "--sources 40 --fps 30 --p99 50ms --prices prices.csv --electricity 0.20"
    module, bought, rented = ask(line)
    assert (module["units"], module["binding_limit"]) == (7, "sources")
    assert module["total_cost"] == pytest.approx(7 * 900 + 7 * 40 * 26.28 * 0.2)
    assert (bought["units"], bought["batch"], bought["binding_limit"]) == (2, 8, "throughput")
    assert (bought["fill_ms"], bought["service_ms"]) == (0, 12.02)
    assert 10 < bought["wait_ms"] < 15  # The batch in progress, and at times a part of another.
    assert bought["total_cost"] == pytest.approx(15_000 + 650 * 26.28 * 0.2)
    assert bought["cost_per_million"] == pytest.approx(18_416.4 / 113_529.6)
    assert bought["samples_per_joule"] == pytest.approx(2 * 8000 / 10.02 / 650)
    assert rented["total_cost"] == pytest.approx(2 * 0.5 * 26_280)
    assert "--capacity 50ms" in bought["to_measure"]

    stock(timed(10, 8, h2d_ms=1.6, d2h_ms=0.4, run=2, **card, **paced(20, 21, paced_power_w=200)))
    bought = ask(line)[1]
    assert (bought["basis"], bought["units"], bought["paced_p99_ms"]) == ("measured", 2, 21)
    assert bought["total_cost"] == pytest.approx(15_000 + 550 * 26.28 * 0.2)


@pytest.mark.usefixtures("full_simulations")
def test_the_limit_decides_the_batch_and_the_units(ask):
    stock(timed(1), timed(4, 16))
    chosen = [ask(f"--rate 6000 --p99 {limit}")[0] for limit in ("1s", "4")]
    assert [(c["batch"], c["units"], c["binding_limit"]) for c in chosen] == [
        (16, 2, "throughput"),
        (1, 17, "p99"),  # In an M/D/1 queue, 1% wait over 3 ms once it is 46% busy.
    ]
    assert chosen[1]["estimated_p99_ms"] <= 4


@pytest.mark.parametrize(
    ("columns", "said", "admitted"),
    [
        ({"accuracy": "waived"}, "accuracy waived", True),
        ({"accuracy": "not comparable"}, "accuracy not comparable", True),
        ({"calibration": "generated"}, "calibrated on generated data", True),
        ({"accuracy": None, "imported_from": "a.log"}, "accuracy not checked", True),
        ({"status": "inaccurate", "reason": "cosine 0.1"}, "inaccurate: cosine 0.1", False),
        ({"idle_s": 0.1}, "timed with pauses", False),
        ({"model_hash": "old"}, "content changed", False),
    ],
)
def test_a_faster_row_without_proof_does_not_win(ask, columns, said, admitted):
    stock(timed(1, precision="int8", **columns), timed(2, model_hash="new"))
    assert ask("--rate 4000")[0]["units"] == 10
    assert said in ask("--rate 4000 --configurations")[1]["reason"]
    (allowed,) = ask("--rate 4000 --allow-unchecked")
    assert allowed["units"] == (5 if admitted else 10)
    # An outdated row that was faster is named, as measuring it again might save units.
    assert (said in (allowed["caveats"] or "")) == (admitted or "model_hash" in columns)


def test_what_is_missing_is_never_zero(cli, ask):
    stock(timed(1), timed(1, device="b/gpu0", device_model="Other"), on_jetson(1, power_w=20))
    line = "--rate 100 --price Card=1 --price orin=500 --electricity 0.1 --years 1"
    jetson, card, other = ask(line)
    assert (jetson["verdict"], jetson["total_cost"]) == ("undecided", pytest.approx(517.52))
    assert card["break_even_cost"] == pytest.approx(516.52)
    assert (card["hardware_cost"], card["total_cost"], card["samples_per_joule"]) == (1, None, None)
    assert "power" in card["reason"] and "price" in other["reason"]
    assert other["units"] == 1 and other["hardware_cost"] is None
    assert "missing could be the cheaper" in cli("procure", *line.split(), "--details").out


def test_streams_count_once_and_the_mean_sets_the_rate(ask):
    stock(timed(4, streams=4), timed(1, mean_ms=2, device="b/gpu0", device_model="Jittery"))
    streamed, jittery = ask("--rate 8000")
    assert (streamed["units"], jittery["units"]) == (10, 20)
    assert "2.0 times its median" in jittery["caveats"]


def test_a_jetson_is_one_module(ask):
    alone = [on_jetson(4), on_jetson(10, "dla0"), on_jetson(10, "dla1"), on_jetson(90, "cpu")]
    stock(*alone, *whole_module(5, 10))
    (module,) = ask("--rate 3200 --price 100 --host-price 9000")
    assert (module["units"], module["total_cost"], module["service_ms"]) == (10, 1000, 10)
    assert "GPU alone" in ask("--sources 4 --fps 30 --p99 9")[0]["configuration"]
    # The GPU's row alone would pair the module's rate with the GPU's latency.
    assert ask("--rate 3200 --where kind=gpu")[0]["units"] == 16


def test_mig_slices_are_bought_by_the_card(ask):
    name = "NVIDIA A100 MIG 1g.5gb"
    slices = [timed(10, device=f"a/gpu0-mig{i}", device_model=name) for i in range(2)]
    stock(*slices, timed(2, device="a/gpu1", device_model="NVIDIA A100"))

    def units(flags):
        return {r["device_model"]: r["units"] for r in ask(f"--rate 1120 {flags}")}

    assert units("--price A100=10") == {"NVIDIA A100": 3, name: 7}
    assert units("--price A100=10 --slices 7") == {"NVIDIA A100": 3, name: 2}
    assert units("--price-per-hour 'MIG 1g.5gb=1'")[name] == 14


def test_models_share_a_unit_unless_one_holds_the_other_up(ask):
    stock(timed(1), timed(40, model="big"))
    loose = ask("--rate m=300 --rate big=5")
    assert [(r["units"], r["busy"]) for r in loose] == [(1, pytest.approx(0.5))] * 2
    tight = ask("--rate m=300 --rate big=5 --p99 m=5")
    assert [(r["units"], r["model_units"]) for r in tight] == [(2, 1)] * 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"power_mode": "15W"}, {}), ({"memory_mb": 5000, "memory_gb": 8}, {"memory_mb": 5000})],
)
def test_models_share_no_board_across_modes_or_beyond_its_memory(ask, ours, theirs):
    stock(on_jetson(1, **ours), on_jetson(1, model="n", **theirs))
    assert ask("--model m --model n --rate 10")[0]["units"] == 2


def test_the_range_covers_the_intervals_and_like_devices(ask):
    peers = [timed(ms, device=f"a/gpu{i}", spread=1.1) for i, ms in enumerate((0.8, 1, 1.5))]
    stock(timed(0.1), *(peer | {"started_at": timed(1, run=2)["started_at"]} for peer in peers))
    stock(timed(1.1, device="b/gpu0", device_model="Other"))
    best, other = ask("--rate 8000 --price 10")
    assert [best[c] for c in ("units_low", "units", "units_high")] == [8, 10, 17]
    assert (best["total_cost_low"], best["total_cost_high"]) == (80, 170)
    assert other["reason"] == "costs 10 more (10%), but the ranges overlap, so the order is unclear"


@pytest.mark.parametrize(("fault", "units"), [("lost", 1), ("model", None)])
def test_only_a_lasting_failure_hides_an_older_row(ask, fault, units):
    stock(timed(1), timed(1, run=2, status="failed", fault=fault, median_ms=None, p99_ms=None))
    assert ask("--rate 1")[0]["units"] == units


def test_an_unknown_device_is_left_out(cli):
    stock(timed(1, device_model="Orin", imported_from="a.log"), timed(1, device_model=None))
    result = cli("procure", "--rate", 1, "--allow-unchecked")
    assert result.status == 1 and "model is unknown: 2" in result.out


def test_each_loser_has_a_reason_and_a_run(cli, ask):
    stock(timed(30, 8), timed(1, model="n", device="b/gpu0", device_model="Other"))
    assert cli("procure", "--rate", "m=10", "--p99", 20).status == 1
    card, _, other, _ = ask("--rate m=10 --rate n=10 --p99 20")
    assert "a batch alone takes 30 ms, over 20" in card["reason"]
    assert "--capacity 20ms" in card["to_measure"]
    assert other["reason"] == "m was not measured on it"
    assert other["to_measure"].startswith("trtfleet run m.onnx --precision fp32 --devices device_")
    assert "one source alone would keep it 375%" in ask("--sources 2 --fps m=1000")[0]["reason"]


def test_a_missing_p99_is_named_until_it_is_measured(ask):
    stock(timed(20, p99_ms=None, p90_ms=21, profile="small"))
    (before,) = ask("--rate 1 --p99 100")
    assert (before["verdict"], before["units"]) == ("not judged", None)
    assert ask("--rate 1 --p99 20")[0]["verdict"] == "cannot serve"  # Its p90 is too slow already.
    assert [ask("--rate 1")[0][key] for key in ("units", "estimated_p99_ms")] == [1, None]
    assert "--shapes x:1x4 --seconds 4 " in before["to_measure"]
    stock(timed(20.1, p99_ms=200, run=2))
    assert ask("--rate 1 --p99 100")[0]["verdict"] == "cannot serve"


def test_the_whole_module_is_asked_for_with_a_campaign(ask, tmp_path):
    stock(on_jetson(5, dims=None, model="it's"))
    words = shlex.split(ask("--rate 1000")[0]["to_measure"].splitlines()[-1])
    (model,) = validate(json.loads(words[2]) | {"name": "c"}, tmp_path, {}).models
    assert (model.name, model.whole_module, model.require.power_mode) == ("it's", True, ["MAXN"])


def test_input_sizes_are_not_mixed(cli, ask):
    stock(*(timed(n / 100, shapes=f"x:1x{n}", dims=f'{{"seq": {n}}}') for n in (100, 400)))
    result = cli("procure", "--rate", 1000)
    assert result.status == 2 and "--where 'model=m,seq=400'" in result.err
    assert ask("--rate 1000 --where model=m,seq=400")[0]["units"] == 5


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "give the load"),
        ("--rate 5", "several models"),
        ("--rate mm=5", "Did you mean 'm'"),
        ("--model m --sources 4", "go together"),
        ("--model m --rate 5 --sources 4 --fps 3", "either a --rate or an --fps"),
        ("--rate m=5 --rate 6", "is for no model"),
        ("--rate m=0", "above 0"),
        ("--rate m=nan", "not an amount"),
        ("--rate m=5 --p99 n=5", "has no load"),
        ("--rate m=5 --p99 soon", "write a time"),
        ("--rate m=5 --headroom 100%", "stays free"),
        ("--rate m=5 --price Cart=5", "Did you mean 'Card'"),
        ("--rate m=5 --price Card=-5", "not an amount"),
        ("--rate m=5 --price 12.000", "could be 12000 or a fraction"),
        ("--rate m=5 --price-per-hour 1,006", "could be 1006 or a fraction"),
        ("--rate m=5 --devices-per-host 0", "not a count"),
        ("--sources 2 --fps m=3 --rate n=5 --frame-p99 9", "every stage an --fps"),
        ("--rate m=1 --rate n=5000 --frame-p99 9", "in their order"),
        ("--rate m=1 --frame-p99 soon", "write a time"),
    ],
)
def test_bad_input(cli, line, said):
    stock(timed(1), timed(1, model="n"))
    result = cli("procure", *line.split())
    assert (result.status, result.out) == (2, "") and said in result.err


def test_every_format_says_estimate_and_keeps_names_as_text(cli):
    stock(timed(1, model="=1+1", device_model="[red]<script>a|b"))
    shown = {
        name: cli("procure", "--rate", 10, "--price", 5, "--format", name, "--details")
        for name in ("table", "csv", "markdown")
    }
    for result in shown.values():
        said = " ".join((result.out + result.err).split())
        assert all(words in said.lower() for words in ("estimate", "copies", "decoding"))
    assert "[red]<script>a|b" in shown["table"].out
    assert max(map(len, shown["table"].out.splitlines())) <= 80
    assert ",'=1+1," in shown["csv"].out
    assert r"\[red\]&lt;script>a\|b" in shown["markdown"].out


def test_a_fleet_file_is_paid_by_the_host(ask):
    stock(timed(1))
    Path("fleet.csv").write_text("host,devices,price\na,gpu0 gpu1 gpu2 gpu3,1000\n")
    (offer,) = ask("--rate 4000 --fleet fleet.csv --host-price 77")
    assert (offer["units"], offer["hosts"], offer["total_cost"]) == (5, 2, 2000)


@pytest.mark.parametrize("chip", ["Orin", "NVIDIA Thor", "NVIDIA Tegra X1"])
def test_a_chip_that_a_log_names_is_no_product(chip):
    assert product_name(timed(1, device_model=chip, imported_from="a.log")) is None


@pytest.mark.parametrize(("price", "doubted"), [(30_000, True), (90_000, False)])
def test_the_headline_names_a_purchase_that_lacks_only_its_power(cli, price, doubted):
    stock(timed(2))
    flags = f"--rate 10 --price-per-hour 3 --price {price} --electricity 0.2"
    opening = " ".join(cli("procure", *flags.split()).out.split("\n\n")[0].split())
    assert ("for 78,840 in all" in opening) != doubted
    assert ("is cheaper if its electricity costs under 48,840" in opening) == doubted


def test_a_price_of_zero_does_not_win_unremarked(cli, ask):
    stock(timed(2))
    assert "counts as free" in ask("--rate 10 --price 0")[0]["caveats"]
    Path("prices.csv").write_text("device_model,price,price_per_hour\n*,10,000\n")
    refused = cli("procure", "--rate", "10", "--prices", "prices.csv")
    assert refused.status == 2 and "line 2, price_per_hour: a rent of 0" in refused.err


def test_the_last_line_says_when_only_a_check_is_lacking(cli):
    stock(timed(2, accuracy=None))
    assert "--allow-unchecked uses them" in " ".join(cli("procure", "--rate", "10").err.split())


def test_layers_that_leave_the_dla_are_a_caveat(ask):
    stock(timed(2, fallback_layers=3))
    assert "layers fall back from the DLA" in ask("--rate 10")[0]["caveats"]


def test_a_device_with_unchecked_rows_is_not_said_to_be_unable(cli, ask):
    others = {"B": {"imported_from": "b.log", "accuracy": None}, "C": {"status": "inaccurate"}}
    stock(
        timed(2, device_model="A"),
        *(timed(1, device=f"{n}/gpu0", device_model=n, **own) for n, own in others.items()),
    )
    flags = "--rate 100 --price A=900 --price B=100 --price C=100"
    verdicts = {offer["device_model"]: offer["verdict"] for offer in ask(flags)}
    assert verdicts == {"A": "best", "B": "not judged", "C": "cannot serve"}
    assert "and perhaps cheaper: B." in cli("procure", *flags.split()).out
    assert ask(f"{flags} --allow-unchecked")[0]["device_model"] == "B"
