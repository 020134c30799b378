"""Write the report: choose its rows, gather its sections, and render them as one HTML file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa
from markupsafe import Markup

from agents import __version__
from agents.worker.contract import Status
from results.check.findings import Reason
from results.check.views import describe_finding
from results.compare.query import allowance_of
from results.errors import InputError
from results.procure.history import relevant_rows
from results.procure.load import Load, Terms
from results.report import capacity, charts, checks, sections, snapshot, words
from results.report.overview import overview
from results.report.ranking import contenders, pareto_front, points_of
from results.report.sections import CostSection
from results.report.summary import summary_sentences
from results.rows import conditions_of, grouped
from results.schema import Row
from results.store import Store
from results.store.storage import write_atomically
from results.work import is_capacity

MOST_ROWS, MOST_BYTES = 2000, 10_000_000
_MOST_LOADS_A_ROW = 20
_OVERHEADS = ("h2d_ms", "d2h_ms", "enqueue_ms", "end_to_end_ms", "first_inference_ms", "load_s")
_VERSIONS = ("driver_version", "jetpack_version", "trtfleet_version")
_SETTINGS = ("model_hash", "input_data", "timing", "builder")


@dataclass(frozen=True)
class WrittenReport:
    """A report's file, its size in bytes, and how many cases it shows and leaves out."""

    path: Path
    size: int
    shown: int
    left_out: int


def write_report(
    store: Store,
    out: str | os.PathLike[str] = "report.html",
    *,
    where: str | Sequence[str] | None = None,
    run: str | None = None,
    allow_unchecked: bool = False,
    load: Load | None = None,
    terms: Mapping[str, Terms] | None = None,
) -> WrittenReport:
    """Write the report on the latest measurement of each case, as `trtfleet report` does.

    Given a `load`, it has a section on cost. `terms` has the prices, as for `procure`.
    """
    path, where = Path(out), [where] if isinstance(where, str) else list(where or ())
    _refuse_other_files(path)
    run_id = None if run is None else store.find_run(run)
    index, _ = snapshot.read_index(store, where, run_id, for_cost=load is not None)
    costs = None
    if load is not None:
        rows = relevant_rows(store, index, [demand.model for demand in load.demands])
        costs = sections.cost_section(rows, load, terms or {}, allow_unchecked)

    latest, most = snapshot.latest(index), MOST_ROWS
    while most:  # Long names leave room for fewer rows.
        fitting = snapshot.whole_models(latest, most, _bought(costs))
        rows = snapshot.without_replaced(snapshot.fetch(store, fitting))
        left_out = snapshot.count_cases(latest) - snapshot.count_cases(fitting)
        content = _content(store, index, rows, where, costs, allow_unchecked)
        html = _template().render(content, run_id=run_id, where=where, left_out=left_out).encode()
        if len(html) < MOST_BYTES:
            write_atomically(path.resolve(), functools.partial(Path.write_bytes, data=html))
            return WrittenReport(path, len(html), len(rows), left_out)
        most = len(rows) // 2
    raise InputError("the latest row alone makes a report of over 10 MB. Leave it out with --where")


def _refuse_other_files(out: Path) -> None:
    """A slip of the shell's completion must not overwrite a model or a campaign."""
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a file. Name one, as in --out report.html")
    if out.exists() and out.stat().st_size and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} exists and is not named .html. Name another file")


def _bought(costs: CostSection | None) -> list[str]:
    return [demand.model for demand in costs.load.demands] if costs else []


def _content(
    store: Store,
    index: pa.Table,
    rows: list[Row],
    where: Sequence[str],
    costs: CostSection | None,
    allow_unchecked: bool,
) -> dict[str, Any]:
    """Return the templates' variables for a report on these rows."""
    campaigns, more_campaigns = checks.histories(store, index, rows, where)
    changes, more_changes = checks.notable_findings(campaigns)
    news = [finding for finding in changes if finding.reason is not Reason.NOT_PLANNED]
    changed = (words.model(finding.row) for finding in news)
    models = list(dict.fromkeys([*_bought(costs), *changed, *map(words.model, rows)]))
    allowance, change_of = allowance_of(store, models), checks.findings_by_row(news, rows)
    side_by_side = overview(_plain(rows), models, change_of, allowance)
    capacities = capacity.capacities(
        list(filter(is_capacity, rows)), models, allow_unchecked, allowance
    )
    engines, more_engines = sections.costliest_layers(store, rows)
    rank = {model: position for position, model in enumerate(models)}
    every = sorted(rows, key=lambda row: (is_capacity(row), rank[words.model(row)]))
    rows = _plain(every)
    engines.sort(key=lambda engine: rank[words.model(engine.row)])
    points = points_of(rows, allow_unchecked)
    all_points = [*points, *(entry.point for entry in capacities.entries)]
    point_of = {row["measurement_id"]: point for point in all_points for row in point.rows}
    row_numbers = {row["measurement_id"]: number for number, row in enumerate(every)}
    front = {point for rivals in contenders(points) for point in pareto_front(rivals)}
    percentiles = sections.percentiles(store, rows)
    paced = snapshot.paced_loads(store, index, rows)

    paced_now = [row for row, shown in paced if not shown["is_older"]]

    def by_row_and_rate(pair: tuple[Row, Row]) -> tuple[int, float]:
        loaded, shown = pair
        return row_numbers[shown["measurement_id"]], loaded["paced_sources"] * loaded["paced_fps"]

    shown_paced = sorted(paced[-len(rows) * _MOST_LOADS_A_ROW :], key=by_row_and_rate)
    data = {
        "headings": charts.HEADINGS,
        "rows": [
            charts.measurement(row, point_of[key], point_of[key] in front, percentiles.get(key))
            for key, row in zip(row_numbers, every, strict=True)
        ],
        "campaigns": [charts.history(campaign, row_numbers) for campaign in campaigns],
        "engines": [charts.operators(engine, row_numbers) for engine in engines],
        "offers": charts.offers(costs) if costs else [],
    }
    return {
        "data": data,
        "rows": every,
        "plain_rows": rows,
        "capacities": capacities,
        "allow_unchecked": allow_unchecked,
        "sentences": summary_sentences(points, capacities, campaigns, costs, paced_now, allowance),
        "matrices": sections.matrices(points, allowance),
        "front": front,
        "has_samples": bool(percentiles),
        "overheads": _OVERHEADS,
        "with_overheads": [row for row in rows if any(row[column] for column in _OVERHEADS)],
        "paced": shown_paced,
        "more_paced": len(paced) - len(shown_paced),
        "with_power": [point for point in points if point.per_joule],
        "costs": costs,
        "has_history": any(campaign.medians for campaign in campaigns),
        "changes": changes,
        "more_changes": more_changes,
        "change_of": change_of,
        "overview": side_by_side,
        "filters": [label.__name__ for label in charts.FILTERS],
        "more_campaigns": more_campaigns,
        "engines": engines,
        "more_engines": more_engines,
        "versions": _distinct(every, _VERSIONS, words.device, words.backend),
        "settings": _distinct(every, _SETTINGS, words.model, words.backend),
        "number_of": lambda row: row_numbers.get(row["measurement_id"]),
        "point_of": lambda row: point_of[row["measurement_id"]],
    }


def _plain(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not is_capacity(row)]


def _distinct(
    rows: Sequence[Row], columns: Sequence[str], *labels: Callable[[Row], str]
) -> list[Row]:
    """Return the last timed row for each combination of these columns and labels."""

    def key(row: Row) -> tuple[object, ...]:
        return *(row[column] for column in columns), *(label(row) for label in labels)

    return [group[-1] for group in grouped((row for row in rows if row["median_ms"]), key)]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("results.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    library = files("plotly") / "package_data" / "plotly.min.js"
    environment.globals |= {
        "words": words,
        "headings": words.headings,
        "Status": Status,
        "conditions_of": conditions_of,
        "describe_finding": describe_finding,
        "version": __version__,
        "plotly": Markup(library.read_text("utf-8")),
    }
    environment.filters |= {"number": words.number, "day": words.day}
    return environment.get_template("page.html")
