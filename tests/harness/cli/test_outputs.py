import csv
import io
from pathlib import Path

import pytest

from tests.support import models
from tests.support.commands import trtfleet, write_campaign
from tests.support.manual import parse


@pytest.mark.parametrize(
    "line",
    [
        "run b.onnx --trace",
        "run b.onnx --check --junit",
        "run b.onnx --check --summary",
        "check --junit",
        "wait 3fa2c1 --summary",
        "doctor --out",
    ],
)
def test_a_flag_that_writes_a_file_spares_models_and_campaigns(cli, tmp_path, line):
    model = models.dense(tmp_path / "b.onnx")
    (blob := tmp_path / "blob").write_bytes(model.read_bytes())
    for path in (model, blob, write_campaign(tmp_path, models=["b.onnx"])):
        before = path.read_bytes()
        result = cli(*line.split(), path.name)
        assert (result.status, path.read_bytes()) == (2, before)
        assert f"{line.split()[-1]} would write to {path.name}" in result.err


def test_last_nights_file_may_be_written_again(tmp_path):
    (junit := tmp_path / "results").write_text("<testsuites/>")
    assert parse(["check", "--junit", str(junit)]) == "check"


def test_a_letter_that_the_locale_lacks_is_escaped(cli, tmp_path):
    log = next(Path(__file__).parents[2].rglob("resnet18-64.log"))
    assert cli("import", log, "--model", "模型é").status == 0
    process = trtfleet("show", "--format", "csv", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    [row] = csv.DictReader(io.StringIO(process.out))
    assert (process.status, row["model"]) == (0, r"\u6a21\u578b\xe9")
