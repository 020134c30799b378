"""Turn the options of `procure` into its answer, for the command, the report and the Python API."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from harness.buying.commands import command
from harness.buying.terms import claims_of, flag_quotes, resolve_terms
from harness.campaign.fleet_file import read_fleet
from harness.campaign.options import is_mapping
from harness.campaign.prices_file import FIELDS, Quote, read_prices
from harness.campaign.quantities import limit_in_ms
from harness.campaign.sheets import parse_amount
from results.errors import InputError, NothingToDo, unknown
from results.procure import answer, history
from results.procure.caveats import assumptions
from results.procure.load import Demand, Load, Terms, products, unmeasured_product
from results.procure.missing import could_win, missing_runs
from results.procure.views import Recommendation
from results.report.page import WrittenReport, write_report
from results.report.snapshot import read_index
from results.schema import Row
from results.select import columns_of, mask, no_match, selector_list
from results.store import Store

log = logging.getLogger("trtfleet")

Names = str | Sequence[str] | None
Amount = float | str | None
# One value for all, a value for each model or device, or the command's `[NAME=]VALUE` entries.
Amounts = Amount | Mapping[str, float | str] | Sequence[float | str]

_LARGEST = 1e12
_MOST_SOURCES = 10**9
_MOST_CROPS = 1000


@dataclass(frozen=True, kw_only=True)
class PurchaseOptions:
    """The load to serve and the prices. Each field is the `procure` flag of the same name."""

    model: Names = None
    rate: Amounts = None
    sources: int | None = None
    fps: Amounts = None
    p99: Amounts = None
    frame_p99: Amount = None
    prices: str | os.PathLike[str] | None = None
    fleet: str | os.PathLike[str] | None = None
    price: Amounts = None
    price_per_hour: Amounts = None
    watts: Amounts = None
    host_price: Amounts = None
    host_watts: Amounts = None
    devices_per_host: Amounts = None
    max_sources: Amounts = None
    slices: Amounts = None
    electricity: Amount = None
    years: Amount = None
    headroom: Amount = None
    spares: int | None = None
    claimed_rate: Amounts = None
    claimed_by: str | Mapping[str, str] | Sequence[str] | None = None

    @property
    def is_empty(self) -> bool:
        return not any(map(entries, vars(self).values()))


def procure(
    store: Path,
    *,
    where: Names = None,
    run: str | None = None,
    allow_unchecked: bool = False,
    configurations: bool = False,
    **options: Any,
) -> list[Row]:
    """Return the records of `procure --format json`. `options` are those of `PurchaseOptions`.

    A device that cannot serve the load is a record with that verdict, not an exception.
    """
    found = recommend(store, PurchaseOptions(**options), where, run, allow_unchecked)
    if not found.offers:
        raise NothingToDo(f"{found.failure}. {found.assumptions[-1]}")
    return found.records(configurations)


def recommend(
    store: Path, options: PurchaseOptions, where: Names, run: str | None, allow_unchecked: bool
) -> Recommendation:
    """Work out the offers from the rows that `where` and `run` select."""
    opened, where = Store.open(store), selector_list(where)
    columns = [*history.COLUMNS, *columns_of(where)]
    stored = opened.table(columns, run and opened.find_run(run), encoded=True)
    selected = stored.filter(mask(stored, where)) if where else stored
    if not _models_of(selected):
        raise no_match(stored, where, f"{store} has no rows of a model yet")
    rows, load, priced = purchase_inputs(opened, stored, selected, options)
    offers = answer.procure(rows, load, priced, allow_unchecked)
    missing = [
        {" ".join(command(run, str(store))): run for run in missing_runs(offer, load, rows)}
        for offer in offers
    ]
    worthwhile = {
        line: run
        for offer, runs in zip(offers, missing, strict=True)
        if could_win(offer, offers[0], load)
        for line, run in runs.items()
    }
    assumed = list(assumptions(offers, load, rows))
    return Recommendation(load, offers, assumed, missing, list(worthwhile.values()))


def report_with_costs(
    store: Path,
    out: str | os.PathLike[str],
    options: PurchaseOptions,
    where: Names,
    run: str | None,
    allow_unchecked: bool,
) -> WrittenReport:
    """Write the HTML report. It has a section on costs if the options name a load."""
    opened, where, load, terms = Store.open(store), selector_list(where), None, None
    if not options.is_empty:
        selected, stored = read_index(opened, where, run and opened.find_run(run), for_cost=True)
        _, load, terms = purchase_inputs(opened, stored, selected, options)
    return write_report(
        opened, out, where=where, run=run, allow_unchecked=allow_unchecked, load=load, terms=terms
    )


def purchase_inputs(
    store: Store, stored: pa.Table, selected: pa.Table, options: PurchaseOptions
) -> tuple[list[Row], Load, dict[str, Terms]]:
    """Return the rows, the load and each product's terms. The tables have `history.COLUMNS`.

    A device's name is matched among all `stored` rows, so that a selector cannot change its sense.
    """
    load = _load(options, _models_of(selected))
    flags = [q for field in FIELDS for q in flag_quotes(field, entries(getattr(options, field)))]
    priced = _terms(stored, flags, options)
    models = [demand.model for demand in load.demands]
    return history.relevant_rows(store, selected, models), load, priced


def _load(options: PurchaseOptions, known: Sequence[str]) -> Load:
    models, rate, fps, p99 = map(entries, (options.model, options.rate, options.fps, options.p99))
    sources = None if options.sources is None else _number("--sources", options.sources, _count)
    demands = _demands(known, models, rate, int(sources) if sources else None, fps, p99)
    if options.frame_p99 is not None:
        demands = _as_pipeline(demands, _number("--frame-p99", options.frame_p99, limit_in_ms))
    return Load(
        demands,
        Load.headroom if options.headroom is None else _headroom(_text(options.headroom)),
        Load.years if options.years is None else _years(_text(options.years)),
        None if options.electricity is None else _number("--electricity", options.electricity),
        int(_number("--spares", options.spares, _count)) if options.spares else 0,
    )


def entries(given: Any) -> list[str]:
    """Write an option's value as the command line would have it, so that one parser reads both."""
    if is_mapping(given):
        return [f"{name}={_text(value)}" for name, value in given.items()]
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(map(_text, given))
    return [] if given is None else [_text(given)]


def _text(value: object) -> str:
    """As text, the number 1.006 could also be 1006. A fourth decimal leaves only one reading."""
    if isinstance(value, str):
        return value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.6f}s"
    return re.sub(r"^(\d+\.\d{3})$", r"\g<1>0", str(value))


def _demands(
    known: Sequence[str],
    models: Sequence[str] | None,
    rate: Sequence[str] | None,
    sources: int | None,
    fps: Sequence[str] | None,
    p99: Sequence[str] | None,
) -> tuple[Demand, ...]:
    """Return each model's load. A value without a name is for the models that have none."""
    rates, frames = _by_model("--rate", rate, _positive), _by_model("--fps", fps, _positive)
    limits = _by_model("--p99", p99, limit_in_ms)
    if not (rates or frames or sources):
        raise InputError("give the load, as in --rate 2000 or --sources 40 --fps 30")
    if bool(sources) != bool(frames):
        raise InputError("--sources and --fps go together, as in --sources 40 --fps 30")
    names = _models_to_serve(known, [*(models or ()), *rates, *frames], limits)
    for flag, given in (("--rate", rates), ("--fps", frames)):
        if "" in given and all(name in rates or name in frames for name in names):
            raise InputError(f"{flag} {given['']:g} is for no model. Name one, or add --model")
    found = []
    for name in names:
        key = name if name in rates or name in frames else ""
        if (key in rates) == (key in frames):
            raise InputError(f"give {name} either a --rate or an --fps")
        limit = limits.get(name, limits.get(""))
        if sources and key in frames:
            found.append(Demand(name, sources * frames[key], sources, limit))
        else:
            found.append(Demand(name, rates[key], None, limit))
    return tuple(found)


def _as_pipeline(stages: Sequence[Demand], limit_ms: float) -> tuple[Demand, ...]:
    """Put the limit on each stage. With only one, it is that model's own p99."""
    first, *later = staged = [replace(stage, frame_p99_ms=limit_ms) for stage in stages]
    if not later:
        return (replace(stages[0], p99_ms=first.limit_ms),)
    for stage in later:
        if stage.sources != first.sources:
            raise InputError("--frame-p99: give every stage an --fps, or every stage a --rate")
        if stage.rate > _MOST_CROPS * first.rate:
            raise InputError(
                f"--frame-p99: {stage.model} would get over {_MOST_CROPS} samples for each frame "
                f"of {first.model}. Give the stages in their order"
            )
    return tuple(staged)


def _models_to_serve(
    known: Sequence[str], named: Iterable[str], limited: Iterable[str]
) -> list[str]:
    """Check the models that the options name. If they name none, the store must have only one."""
    names = list(dict.fromkeys(filter(None, named)))
    for name in filter(None, (*names, *limited)):
        if name not in known:
            raise InputError(unknown("model", name, known))
    if not names and len(known) > 1:
        raise InputError(f"the store has several models. Choose with --model: {', '.join(known)}")
    names = names or list(known)
    for name in filter(None, limited):
        if name not in names:
            raise InputError(f"--p99 names {name}, which has no load. Give it a --rate or --fps")
    return names


def _models_of(index: pa.Table) -> list[str]:
    return list(filter(None, dict.fromkeys(index["model"].unique().to_pylist())))


def _terms(stored: pa.Table, flags: Sequence[Quote], options: PurchaseOptions) -> dict[str, Terms]:
    prices, fleet = options.prices, options.fleet
    sheet, unread = read_prices(Path(prices)) if prices else ([], [])
    if unread:
        log.warning("%s: these columns are not read: %s", prices, ", ".join(unread))
    hosts = read_fleet(Path(fleet)) if fleet else ()
    measured = products(history.device_rows(stored))
    rates = _by_model("--claimed-rate", entries(options.claimed_rate), _positive)
    claims = claims_of(rates, entries(options.claimed_by), measured)
    terms = resolve_terms([*measured, *map(unmeasured_product, claims)], flags, sheet, hosts)
    return {name: replace(given, claim=claims.get(name)) for name, given in terms.items()}


def _number(flag: str, given: float | str, parse: Callable[[str], float] = parse_amount) -> float:
    try:
        return parse(_text(given))
    except ValueError as error:
        raise InputError(f"{flag} {given}: {error}") from None


def _years(text: str) -> float:
    return _number("--years", text, _positive)


def _headroom(text: str) -> float:
    """Parse `20%` or `0.2`. A bare 20 can only be a percentage, but 1 could be either."""
    value = _number("--headroom", text.strip().removesuffix("%"))
    share = value / 100 if "%" in text or value > 1 else value
    if share >= 1:
        raise InputError(f"--headroom {text}: give the share that stays free, as in 20%")
    return share


def _by_model(
    flag: str, given: Sequence[str] | None, parse: Callable[[str], float]
) -> dict[str, float]:
    found: dict[str, float] = {}
    for entry in given or ():
        name, _, text = entry.rpartition("=")
        value = _number(flag, text, parse)
        if found.setdefault(name.strip(), value) != value:
            raise InputError(f"{flag} is given twice for {name or 'every model'}; keep one")
    return found


def _positive(text: str) -> float:
    value = parse_amount(text)
    if not 1 / _LARGEST <= value <= _LARGEST:
        raise ValueError(f"write a number above 0, and up to {_LARGEST:.0e}")
    return value


def _count(text: str) -> float:
    value = parse_amount(text)
    if value % 1 or not 1 <= value <= _MOST_SOURCES:
        raise ValueError(f"write a whole number from 1 to {_MOST_SOURCES}")
    return value
