import csv
import io
from pathlib import Path

import pyarrow as pa
import pytest

from results.output import Format, emit
from results.schema import MEASUREMENTS, PLANS
from results.store import store as store_module
from tests.support.commands import finish, start
from tests.support.reports import searched
from tests.support.rows import row, store_of_runs, store_with

STORE = Path("trtfleet-store")


def test_show_takes_the_latest_run_by_default(cli):
    store_with(STORE, row(run=2), row(run=1), row(run=1, tags='{"rack": "a"}'))

    def runs(*flags):
        return [stored["run_id"] for stored in cli("show", "--format", "json", *flags).rows]

    assert runs() == ["run2"]
    assert runs("--all") == ["run1", "run1", "run2"]
    assert runs("--run", "n1") == ["run1", "run1"]
    assert runs("--all", "--where", "rack=a") == ["run1"]
    assert cli("show", "--where", "model=other").status == 1
    assert "Did you mean 'precision'" in cli("show", "--where", "precison=fp16").err


@pytest.mark.parametrize("output", [Format.CSV, Format.JSON])
def test_blocks_of_rows_print_as_the_whole_store_does(cli, capsys, monkeypatch, output):
    monkeypatch.setattr(store_module, "_BLOCK_ROWS", 2)
    rows = [row(run=run, model=f'-m,"{run}"') for run in (3, 1, 2, 2, 1)]
    store = store_with(STORE, *rows, rows[0] | {"attempt": 2}, rows[1] | {"run_id": "again"})
    unmeasured = {name: row(run=2).get(name) for name in PLANS.names} | {"status": "planned"}
    store.append("plans", "run2", [unmeasured])
    newer = pa.Table.from_pylist([row(run=4)], MEASUREMENTS).append_column("watts", [[7.5]])
    store.tables["measurements"].append("run4", newer)
    emit(store.table(None).to_pylist(), output, [])
    whole = capsys.readouterr().out
    assert "watts" in whole and "lost" in whole
    assert cli("show", "--all", "--format", output).out == whole
    assert len(cli("show", "--all", "--where", "watts>7", "--format", "json").rows) == 1


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    store_of_runs(tmp_path, *[row(None, notes="long" * 100) for _ in range(2500)])
    process = start("show", "--format", "csv", "--store", tmp_path)
    assert process.stdout.readline().startswith("run_id,")
    process.stdout.close()
    assert finish(process).err == ""


def test_names_stay_text(cli):
    store_with(STORE, row(model="=1+1", profile="[red]a|b<i>\x1b"))
    assert "[red]a|b<i> " in cli("show").out
    assert r"\[red\]a\|b&lt;i>" in cli("show", "--format", "markdown").out
    assert next(csv.DictReader(io.StringIO(cli("show", "--format", "csv").out)))["model"] == "'=1+1"


def test_a_modules_readings_are_footnotes(cli):
    dla = {"dla_layers": 40, "dla_subgraphs": 1, "fallback_layers": 3, "family": "jetson"}
    store_with(STORE, row(module_samples_per_s=2500.0, power_w=14.25, gpu_clock_mhz=918.0, **dla))
    shown = cli("show").out
    assert "the whole module: 2500 samples/s" in shown and "14.2 W, GPU at 918 MHz" in shown
    assert "40 layers in 1 subgraph, and 3 layers fell back" in shown


def test_a_crowded_row_keeps_its_numbers_and_its_status(cli):
    shape = "8x3x448x448"
    store_with(
        STORE,
        row((0.1, 2, 60), profile=shape, shapes=f"x:{shape}", status="inaccurate", p99_ms=1e-3),
    )
    lines = cli("show").out.splitlines()
    assert max(map(len, lines)) <= 80
    [line] = [line for line in lines if line.startswith("fp32")]
    assert line.split()[1:] == [
        shape,
        shape,
        "2.289",
        "\N{MULTIPLICATION SIGN}/÷2838",
        "0.001000",
        "436.8",
        "inaccurate",
    ]


def test_markdown_has_both_ends_of_a_capacitys_interval(cli):
    store_with(STORE, searched(1000.0, width=0.25))
    shown = cli("show", "--format", "markdown").out
    assert "| capacity_per_s | capacity_low_per_s | capacity_high_per_s |" in shown
    assert "| 1000 | 800.0 | 1250 |" in shown


def test_other_figures_get_tables_of_their_own(cli):
    paced = {"paced_sources": 4, "paced_fps": 30.0, "paced_arrivals": "poisson"}
    paced |= {"paced_kept_up": False, "paced_samples_per_s": 88.2, "paced_mean_batch": 2.04}
    store_with(STORE, row(**paced, energy_mj=12.5, drift_pct=3.0, load_s=0.5, memory_mb=64.0))
    shown = " ".join(cli("show").out.split())
    assert "at 4 \N{MULTIPLICATION SIGN} 30 a second, poisson" in shown and "2.0 no, 88/s" in shown
    assert "Energy" in shown and "12.50" in shown and "+3.0%" in shown
    assert "Spread" not in shown and "fresh process" not in shown
    details = " ".join(cli("show", "--details").out.split())
    assert "load s first inference ms MiB" in details and "0.5000 64.00" in details
    assert "While timed" not in details
