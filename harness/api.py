"""The Python API. Each function takes its command's flags as keywords, and runs the same code."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from agents.worker.contract import Status
from harness import purchase
from harness.buying import request as buying
from harness.campaign.flags import CampaignSource
from harness.campaign.options import plain_value
from harness.models.facts import read_graph
from harness.remote.gateway import through
from harness.run import commands, request
from inventory.selector import SelectorError
from results.check.findings import CheckResult
from results.check.runs import accept_run, check_store
from results.compare.query import CompareOptions, compare_table
from results.errors import InputError, unknown
from results.layers.query import LayerQuery, layer_records
from results.select import mask, selector_list
from results.store import Store, as_frame

PathLike = str | os.PathLike[str]
Selectors = str | Sequence[str] | None


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except SelectorError as error:
        raise InputError(str(error)) from None


@_as_input_errors()
def plan(campaign: CampaignSource, **options: Any) -> pd.DataFrame:
    """Return a row for each measurement that `run_campaign` would make or skip."""
    with through(options.get("address"), options.pop("install", False)):
        return pd.DataFrame(commands.plan(campaign, **options))


@_as_input_errors()
def run_campaign(
    campaign: CampaignSource, store: PathLike | None = None, **options: Any
) -> pd.DataFrame:
    """Run a campaign, as a file or a mapping, or models' files, folders or globs; return its rows.

    The keywords are the flags of `trtfleet run`, as in `precision="fp16", dims={"batch": [1, 8]}`,
    apart from those of the gate, which `check` takes. A job that fails is a row, not an exception.
    """
    with through(options.get("address"), options.pop("install", False)):
        return request.run(campaign, _store_path(store), **options)


@_as_input_errors()
def load_store(store: PathLike | None = None, *, where: Selectors = None) -> pd.DataFrame:
    """Return the current row of each measurement in every run, oldest run first."""
    table = Store.open(_store_path(store)).table(None, pending=True)
    return as_frame(table.filter(mask(table, selector_list(where))))


@_as_input_errors()
def compare(
    rows: pd.DataFrame,
    *,
    by: str | None = None,
    baseline: str | None = None,
    candidate: str | None = None,
    pool: bool = True,
) -> pd.DataFrame:
    """Return what `trtfleet compare` prints, for rows from `load_store` or `run_campaign`."""
    ended = rows[rows["status"] != Status.PENDING]  # The others would hide earlier results.
    table = pa.Table.from_pandas(ended, preserve_index=False)
    return pd.DataFrame(compare_table(table, CompareOptions(by, (), baseline, candidate, pool)))


@_as_input_errors()
def check(
    store: PathLike | None = None, *, accept: str | None = None, **options: Any
) -> CheckResult:
    """Judge a run as `trtfleet check` does. The result has its `records` and its `outcome`.

    `accept` first makes that run the baseline, and then judges it.
    """
    path, options = _store_path(store), _known(options, check_store)
    if accept is not None:
        if not isinstance(accept, str):
            raise InputError('`accept` names a run, as in accept="latest"')
        if options.keys() - {"where"}:
            raise InputError("`accept` goes only with `where`. Leave the other keywords out")
        options["run"] = accept_run(path, accept, **options).run_id
    return check_store(path, **options)


@_as_input_errors()
def procure(store: PathLike | None = None, **options: Any) -> pd.DataFrame:
    """Return the offers for a load, as in `rate=2000, p99="20ms", price={"*H100*": 30000}`.

    A device that cannot serve the load is a row with that verdict, not an exception. With
    `measure=True`, what is missing is run first.
    """
    with through(options.get("address"), options.pop("install", False)):
        options = _known(options, buying.procure, buying.PurchaseOptions, purchase.Measuring)
        return pd.DataFrame(purchase.procure(_store_path(store), **options))


@_as_input_errors()
def layers(
    store: PathLike | None = None,
    *,
    where: Selectors = None,
    onnx: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return each layer's time or, given a `baseline`, two engines' times chunk by chunk."""
    graph = read_graph(Path(onnx)) if onnx else None
    query = LayerQuery(
        where=selector_list(where), graph=graph, **plain_value(_known(options, LayerQuery))
    )
    return pd.DataFrame(layer_records(_store_path(store), query))


@_as_input_errors()
def report(
    store: PathLike | None = None,
    out: PathLike = "report.html",
    *,
    where: Selectors = None,
    run: str | None = None,
    allow_unchecked: bool = False,
    **cost: Any,
) -> Path:
    """Write the HTML report, and return its path. `procure`'s keywords add a section on cost."""
    asked = buying.PurchaseOptions(**_known(cost, buying.PurchaseOptions))
    path = _store_path(store)
    return buying.report_with_costs(path, out, asked, where, run, allow_unchecked).path


def _known(keywords: dict[str, Any], *takers: Callable[..., object]) -> dict[str, Any]:
    """Return the keywords, after refusing one that none of these functions or classes takes."""
    names = [name for taker in takers for name in inspect.getfullargspec(taker).kwonlyargs]
    for keyword in keywords.keys() - names:
        raise InputError(unknown("keyword", keyword, names))
    return keywords


def _store_path(store: PathLike | None) -> Path:
    return Path(store or os.environ.get("TRTFLEET_STORE") or "trtfleet-store")
