"""The docs' commands parse or run, their output is fresh, and their links lead somewhere."""

import doctest
import os
import re
import runpy
from pathlib import Path

import pytest

from docs.examples import cut_like, renewed
from results.procure.estimate import estimated_capacity
from results.store import Store, records
from tests.support import manual, models
from tests.support.commands import pick
from tests.support.manual import EXAMPLES, PAGES, README, ROOT
from tests.support.trtexec_logs import log

NOT_RUN = {
    r"uv tool install": "it installs",
    r"^uv run pytest": "it is what runs this",
    r"^uv run trtfleet demo": "test_private_ray.py runs it",
    r"--address (lab-head|ssh://)": "it needs the user's fleet",
}
BRIEFLY = {"run": "--passes 2 --seconds 0", "trtexec": "--warmUp=0 --duration=0"}
every_page = pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)


def shown(path):
    return manual.lines(path) + (manual.mentions(path) if path.suffix == ".md" else [])


@pytest.mark.parametrize("path", [README, *PAGES, *EXAMPLES], ids=lambda path: path.name)
def test_every_line_parses(path):
    whole = manual.lines(path)
    for line in shown(path):
        if (words := manual.arguments(line)) is None:
            assert not re.search(r"(^|[;&|] *)trtfleet ", line), (
                f"give it a line of its own: {line}"
            )
            continue
        try:
            manual.parse(words, line in whole)
        except Exception as error:
            pytest.fail(f"{line}\n{error!r}")


@pytest.mark.parametrize(
    "line", ["rn m.onnx", "run", "run m.onnx --precison fp16", "show --format xml", "cache"]
)
def test_a_wrong_line_does_not_parse(line):
    with pytest.raises(Exception, match=r"(?i)no command|missing|no such option|xml"):
        manual.parse(line.split())


def test_each_kind_of_file_is_read():
    found = {path.name: list(filter(None, map(manual.arguments, shown(path)))) for path in EXAMPLES}
    assert all(lines for name, lines in found.items() if not name.endswith(".yaml")), found
    assert found["Dockerfile"] == found["trtfleet-agent.service"]


@every_page
def test_every_link_has_its_target(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


@every_page
def test_the_output_shown_is_fresh(page):
    text = page.read_text()
    assert text == renewed(text), "renew it with: uv run python -m docs.examples"


def test_only_blocks_of_stored_results_are_renewed():
    block = "```console{}\n$ trtfleet --version\nstale\n```\n"
    assert re.search(r"--version\ntrtfleet \d.*\n```", renewed(block.format("")))
    for kept in (block.format(" measured"), block.format(" recorded")):
        assert renewed(kept) == kept


@pytest.mark.parametrize(
    ("shown_before", "kept"),
    [
        ("", "title|fp32  2.0 ok|fp16  1.0 ok|note"),
        ("title\nfp32 9.9 ok\n...\n", "title|fp32  2.0 ok|..."),
        ("...\nfp16 9.9 ok\n", "...|fp16  1.0 ok|note"),
        ("...\nfp16 9.9 ok\n...\n", "...|fp16  1.0 ok|..."),
        ("title\n...\nnote\n", "title|...|note"),
    ],
)
def test_new_output_is_cut_where_the_old_was(shown_before, kept):
    printed = ["title", "fp32  2.0 ok", "fp16  1.0 ok", "note"]
    assert cut_like(shown_before, printed) == kept.split("|")


def test_the_python_example_prints_what_is_shown(monkeypatch):
    monkeypatch.chdir(ROOT)
    source = "".join(manual.blocks(ROOT / "docs" / "python.md", "pycon"))
    example = doctest.DocTestParser().get_doctest(source, {}, "python.md", None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_the_tutorials_model_runs(cli, without_ray):
    runpy.run_path(ROOT / "examples" / "make_model.py")
    lines = manual.lines(ROOT / "docs" / "tutorial.md")
    inspect, run = (manual.arguments(line) for line in lines if "model.onnx" in line)
    assert cli(*inspect).status == 0
    rows = cli(*run, *BRIEFLY["run"].split(), "--format", "json").rows
    outcomes = [(row["batch"], row["status"], row["input_data"]) for row in rows]
    assert outcomes == [(1, "ok", "samples"), (8, "ok", "samples")]


def test_the_readme_and_the_examples_run(cli, without_ray, monkeypatch):
    monkeypatch.setenv("ACCEPT", "latest")
    models.dense("model.onnx")
    Path("examples").symlink_to(ROOT / "examples")
    tokens = "float[1, sequence_length]"
    models.write("models/text/model.onnx", f"({tokens} x) => ({tokens} y) {{ y = Relu(x) }}")
    Path("logs").mkdir()
    Path("logs/old.log").write_text(log())
    lines = [line for path in (README, *EXAMPLES) for line in shown(path)]
    assert all(any(re.search(pattern, line) for line in lines) for pattern in NOT_RUN)
    results = {}
    for line in lines:
        if any(re.search(pattern, line) for pattern in NOT_RUN):
            continue
        words = manual.arguments(os.path.expandvars(line))
        assert words, f"say in NOT_RUN why this is not run: {line}"
        result = results[words[0]] = cli(*words, *BRIEFLY.get(words[0], "").split())
        assert result.status == 0, f"{line}\n{result.err}"

    assert "model.onnx" in Path("campaign.yaml").read_text()
    assert re.search("fp32 +fp16", results["compare"].out)
    assert "model" in Path("report.html").read_text()
    rows = cli("show", "--all", "--format", "json").rows
    assert {row["batch"] for row in pick(rows, precision="fp32", status="ok")} == {1, 8}
    assert pick(rows, imported_from="old.log")


@pytest.mark.parametrize("command", ["show --all", "compare", "report"])
def test_the_example_store_serves(cli, command):
    result = cli(*command.split(), "--store", ROOT / "examples" / "h100-store")
    assert result.status == 0, result.err
    printed = result.out or Path("report.html").read_text()
    assert "bert" in printed and "resnet50" in printed


def test_the_known_changes_are_found_in_the_h100s_rows(cli):
    store = ("--store", ROOT / "examples" / "h100-changes", "--format", "json")
    heavier = cli("check", "--run", "ea74a1", *store)
    assert (heavier.status, [row["verdict"] for row in heavier.rows]) == (3, ["regression"])
    assert cli("check", "--run", "e0660e", *store).status == 0

    layers = ("layers", "--baseline", "run_id=*a354fd", *store)
    assert "is outside --run" in cli(*layers, "--run", "ea74a1").err
    chunks = cli(*layers, "--candidate", "run_id=*ea74a1")
    [slower] = pick(chunks.rows, verdict="slower")
    assert "layer3.1/conv2" in slower["name"]

    sides = ("--baseline", "runtime=old", "--candidate", "runtime=new")
    [slowed] = pick(cli("check", "--run", "b2200f", *sides, *store).rows, verdict="regression")
    assert "64x128" in slowed["shapes"] and "1.4.0.76-rtx to 1.5" in slowed["changed"]


@pytest.mark.parametrize(
    ("example", "model", "within", "page"),
    [
        ("h100-sweep", "resnet50", 12, README),
        ("h100-tensorrt", "resnet18", 10, ROOT / "docs" / "hardware.md"),
    ],
)
def test_trtexecs_rows_stand_beside_ours_with_the_documented_ratios(
    cli, example, model, within, page
):
    store = ("--store", ROOT / "examples" / example, "--format", "json")
    rows = cli("show", "--all", "--where", f"model={model},precision=fp16", *store).rows
    ours, theirs = (
        {row["batch"]: row["median_ms"] for row in pick(rows, device=device)}
        for device in ("vm/gpu0", "imported/gpu0")
    )
    near = [ratio for batch in ours if abs((ratio := ours[batch] / theirs[batch]) - 1) <= 0.01]
    assert (len(ours), len(near)) == (12, within)
    assert f"{min(near):.3f} to {max(near):.3f}" in page.read_text()


@pytest.mark.parametrize("run", ["cb2ca6", "050d79", "59c369"])
def test_the_estimate_from_the_h100s_ordinary_rows_is_near_its_measured_capacity(run):
    rows = records(Store.open(ROOT / "examples" / "h100-capacity").measurements(None))
    [searched] = [row for row in rows if row["run_id"].endswith(run)]
    ordinary = pick(rows, engine_hash=searched["engine_hash"], capacity_limit_ms=None)
    limit_ms, streams = searched["capacity_limit_ms"], searched["capacity_streams"]
    estimate = estimated_capacity(ordinary, limit_ms, streams)
    assert estimate == pytest.approx(searched["capacity_per_s"], rel=0.15)


def test_the_h100s_warm_run_agrees_with_its_cold_one(cli):
    store = ("--store", ROOT / "examples" / "h100-shapes", "--format", "json")
    result = cli("check", "--run", "8fd838", "--baseline", "run_id=*0d7281", *store)
    assert (result.status, [row["verdict"] for row in result.rows]) == (0, ["steady"] * 12)
    # The cold run was checked in a process of its own, and the warm one in its first pass.
    cold, warm = (cli("show", "--run", run, *store).rows for run in ("0d7281", "8fd838"))
    assert [row["output_errors"] for row in warm] == [row["output_errors"] for row in cold]


def test_the_example_campaign_plans_the_example_stores_rows(cli):
    Path("two.yaml").write_text((ROOT / "examples" / "two-models.yaml").read_text())
    graph = "(float[batch, {1}] {0}) => (float[batch, {1}] y) {{ y = Relu({0}) }}"
    models.write("models/resnet50.onnx", graph.format("images", "3, 224, 224"))
    models.write("models/bert.onnx", graph.format("ids", "128"))
    planned = cli("plan", "two.yaml", "--devices", "kind=cpu", "--format", "json").rows
    store = ROOT / "examples" / "h100-store"
    stored = cli("show", "--all", "--store", store, "--format", "json").rows
    keys = ("model", "backend", "precision", "profile", "batch")
    cases = [sorted([row[key] for key in keys] for row in rows) for rows in (planned, stored)]
    assert cases[0] == cases[1]
