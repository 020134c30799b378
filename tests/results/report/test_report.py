from pathlib import Path

import numpy as np
import pytest
from markupsafe import escape

from results.columns import COLUMNS
from results.procure.load import Demand, Load
from results.report import page as pages
from results.report.ranking import pareto_front, points_of
from results.schema import MEASUREMENTS
from tests.support.nights import write
from tests.support.purchases import paced
from tests.support.reports import Page, everything, timed


@pytest.fixture
def report(cli):
    def made(*arguments):
        result = cli("report", *arguments)
        assert result.status == 0, result.err
        return Page()

    return made


def test_inaccurate_imported_and_unproven_rows_win_nothing(report):
    write(
        timed(2),
        timed(4, 8),
        timed(5, 4),
        timed(0.1, precision="fp8", status="inaccurate", reason="cosine 0.2"),
        timed(0.2, precision="fp16", imported_from="old.log"),
        timed(0.3, precision="int8", calibration="generated"),
    )
    page = report()
    assert page.front() == [2, 4]
    assert [r["mark"] for r in page.data["rows"][3:]] == ["inaccurate", "imported", "unranked"]
    assert "m: 2.00 ms ±0.25% at best, and up to 2,000 samples/s" in page.text("findings")
    assert "faster" not in page.text("findings") + page.text("matrix")
    assert 'class="n best"' not in page.source and "cosine 0.2" in page.text("failures")
    assert report("--allow-unchecked").front() == [0.3]


def test_the_front_is_what_nothing_beats():
    random, blank = np.random.default_rng(0), dict.fromkeys(MEASUREMENTS.names)
    for _ in range(20):
        rows = [blank | timed(ms, batch) for ms, batch in random.integers(1, 7, (12, 2)).tolist()]
        points = points_of(rows, False)
        pairs = {(p.latency, p.rate) for p in points}
        unbeaten = {
            p
            for p in points
            if not any(ms <= p.latency and r >= p.rate for ms, r in pairs - {(p.latency, p.rate)})
        }
        assert set(pareto_front(points)) == unbeaten


def test_sizes_of_sample_do_not_compete(report):
    write(timed(1, shapes="x:1x128"), timed(3, shapes="x:1x384"), timed(9, 2, shapes="x:2x384"))
    page = report()
    assert page.front() == [1, 3] and "m at Nx384: 3.00 ms ±0.25% at best" in page.text("findings")


def test_only_the_latest_model_can_win(report):
    write(
        timed(1, model_hash="old"),
        timed(1, device="b/gpu0", model_hash="old"),
        timed(5, run=2, model_hash="new"),
    )
    page = report()
    assert len(page.data["rows"]) == 3 and page.front() == [5]
    assert "before the model's content changed" in page.text("findings")
    assert report("--run", "run1").front() == [1, 1]


def test_each_power_mode_keeps_its_row(report):
    write(timed(4, power_mode="15W"), timed(2, run=2, power_mode="MAXN"))
    assert "Card in MAXN takes 0.500 times as long as Card in 15W" in report().text("findings")


def test_a_whole_module_is_one_point(report):
    team = {"concurrency": "whole module", "module_samples_per_s": 1250.0, "power_w": 25.0}
    write(timed(1, **team), timed(4, device="a/dla0", **team))
    drawn = [(r["ms"], r["rate"], r["perJoule"]) for r in report().data["rows"] if r["rate"]]
    assert drawn == [(4, 1250, 50)]
    assert report("--where", "device=a/gpu0").front() == []


def test_a_near_tie_is_called_one_and_rtx_is_named(report):
    rtx = {"backend_version": "1.6-rtx"}
    write(timed(1, **rtx), timed(1.0005, precision="fp16", **rtx))
    told = report().text("findings")
    assert "with TensorRT-RTX 1.6 on Card (a/gpu0), though not clearly ahead of fp16" in told
    assert "as long as fp32: unclear." in told  # One build of each cannot show less than 3%.


def test_empty_sections_say_what_would_fill_them(report):
    write(timed(None, status="failed", reason="out of memory"))
    page = report()
    fills = {"energy": "power_w", "cost": "--prices", "layers": "--layers", "history": "again"}
    fills |= {"paced": "--sources", "copies": "A run on a GPU"}
    for section, hint in (fills | {"findings": "No row can be ranked"}).items():
        assert hint in page.text(section)


def test_history_layers_and_cost_are_those_of_their_commands(cli, report):
    everything("trtfleet-store")
    Path("prices.csv").write_text("device_model,price\nCard auto,1000\nBoard,500\n")
    load = ("--rate", "5000", "--prices", "prices.csv")
    page = report(*load)
    best = cli("procure", *load, "--format", "json").rows[0]
    assert (best["units"], best["total_cost"]) == (4, 4000)
    said = " ".join(cli("procure", *load).out.split())
    answer = page.text("findings").removeprefix("Findings ").partition(" Load:")[0]
    assert "buy 4 x Card auto" in answer and "4,000" in answer and answer in said
    assert "1 regression in detector" in page.text("findings")
    assert "a step that began in run run9" in page.text("history")
    assert "the driver" in page.text("history")
    [campaign] = page.data["campaigns"]
    assert campaign["runs"][campaign["series"][0]["since"]] == "run9"
    assert page.data["engines"][0]["percent"] == [75, 25]
    assert page.data["rows"][0]["spread"] == [1.155, 1.175, 1.2, 1.225, 1.245]
    assert "50.0 10.0 5.00" in page.text("energy")


def test_an_import_is_never_bought(report):
    write(timed(10), timed(1, device="b/gpu0", device_model="Other", imported_from="a.log"))
    Path("prices.csv").write_text("device_model,price\nCard,1000\nOther,1\n")
    page = report("--rate", "10", "--prices", "prices.csv", "--allow-unchecked")
    assert [offer["name"] for offer in page.data["offers"]] == ["buy 1 x Card"]


def test_a_large_store_loses_whole_models_and_says_so(cli, monkeypatch):
    monkeypatch.setattr(pages, "MOST_ROWS", 5)
    write(*(timed(b, b, run, model=f"m{run}") for run in (1, 2, 3) for b in (1, 2)))
    assert "2 more cases did not fit" in cli("report").err
    assert [r["model"] for r in Page().data["rows"]] == ["m2", "m2", "m3", "m3"]
    assert "2 more cases did not fit" in Page().source


def test_long_names_cannot_swell_the_file(cli):
    write(*(timed(1, model=str(number) * 200_000) for number in range(8)))
    assert "did not fit" in cli("report").err
    assert Path("report.html").stat().st_size < 10_000_000


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--out", "."], 2, "is not a file"),
        (["--out", "model.onnx"], 2, "is not named .html"),
        (["--prices", "model.onnx"], 2, "give the load"),
        (["--where", "colour=red"], 2, "colour"),
        (["--where", "model=other"], 1, "no row matches"),
    ],
)
def test_bad_input_loses_nothing(cli, arguments, status, message):
    write(timed(1))
    kept = [Path("model.onnx"), Path("report.html")]
    for path in kept:
        path.write_text("kept")
    result = cli("report", *arguments)
    assert result.status == status and message in result.err
    assert [path.read_text() for path in kept] == ["kept", "kept"]


def test_energy_copies_and_conditions_appear(report):
    energy = {"power_w": 50.0, "load_power_w": 200.0, "energy_mj": 800.0, "net_energy_mj": 600.0}
    host = {"h2d_ms": 3.0, "d2h_ms": 0.5, "enqueue_ms": 0.01, "conditions": "transfer-bound"}
    write(
        timed(2, 2, builds=3, passes=9, **energy, **host),
        timed(1, 2, precision="fp16", power_w=400.0, conditions="shared"),
        timed(4, power_w=50.0),
    )
    page = report()
    drawn = [(row["perJoule"], row["bursts"], row["copies"]) for row in page.data["rows"]]
    assert drawn == [(2.5, False, [3, 0.5]), (None, False, None), (5, True, None)]
    assert "200 2.50 full load 800 600" in page.text("energy")
    assert "2.00 3.00 0.500 0.0100 transfer-bound" in page.text("copies")
    assert "1 shared: another program" in page.text("findings")
    assert "a/gpu0 was shared with another program" in page.text("matrix")
    assert "9 over 3 builds" in page.text("measurements")


def test_each_paced_load_keeps_its_latest_row_and_confirms_the_cost(report):
    write(
        timed(1, model_hash="old", **paced(5, 77)),
        timed(1, run=2, model_hash="new", **paced(20, 66)),
        timed(1, run=3, model_hash="new", **paced(40, None, kept_up=False)),
        timed(1, run=4, model_hash="new", **paced(20, 4)),
        timed(1, run=5, model_hash="new"),
    )
    Path("prices.csv").write_text("device_model,price\nCard,1000\n")
    page = report("--sources", "40", "--fps", "30", "--p99", "5", "--prices", "prices.csv")
    table = page.text("paced")
    assert "20 30 staggered 2.00 4.00" in table and table.count("staggered") == 3
    assert "file old 5 30 staggered" in table
    assert table.endswith("40 30 staggered 2030-01-04 fell behind")
    assert "Measured: buy 2 x Card, for 2,000 in all." in page.text("findings")
    assert "1 of 2 measurements kept up" in page.text("findings")


def test_a_cold_row_does_not_compete_with_warm_ones(report):
    write(timed(2), timed(1, precision="fp16", timing='{"cold_l2": true}'))
    page = report()
    assert page.front() == [2] and "1 unranked: timed with a cold L2" in page.text("findings")


def test_the_function_is_silent_and_writes_what_the_command_does(cli, capsys):
    store = write(timed(1), timed(2, model="other"))
    load = Load((Demand("m", 10.0, None, None),))
    written = pages.write_report(store, "own.html", where="model=m", run="run1", load=load)
    assert (written.path, written.shown, capsys.readouterr()) == (Path("own.html"), 1, ("", ""))
    cli("report", "--where", "model=m", "--run", "run1", "--rate", "10")
    assert Page("own.html").source == Page().source


def test_a_heading_and_its_meaning_are_those_of_the_column(report):
    write(timed(1, enqueue_ms=0.01))
    column = COLUMNS["enqueue_ms"]
    heading = f'title="{escape(column.meaning)}"><button>{column.heading} ms</button>'
    assert heading in report().source
