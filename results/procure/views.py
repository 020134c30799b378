"""Print the answer of `procure`, or give it as records."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from results.output import Format, cell, emit, escaped, printable, say
from results.procure.answer import Offer, OfferVerdict, SizedBy
from results.procure.caveats import offer_caveats
from results.procure.costs import Payment
from results.procure.load import Load
from results.procure.missing import MissingRun
from results.procure.records import (
    OfferRecord,
    as_row,
    configuration_records,
    offer_record,
    offer_records,
)
from results.procure.sizing import BindingLimit
from results.procure.summary import MISSING, basis, bill, headline, money
from results.schema import Row
from results.tables import table

_CONFIGURATIONS = ("device_model", "way", "model", "configuration", "units", "reason")
_NUMBERS = ("units", "total cost", "a million", "samples/J")
_MOST_OFFERS = 5  # On the one screen, and in the memo.


@dataclass(frozen=True)
class Recommendation:
    """Everything that `procure` has to say about one load."""

    load: Load
    offers: list[Offer]  # The best first.
    assumptions: list[str]
    # For each offer, the runs that would measure what it lacks, by their command lines.
    missing: list[dict[str, MissingRun]]
    to_measure: list[MissingRun]  # Those of the offers that could still win.

    @property
    def failure(self) -> str | None:
        """The message for when no offer serves the load."""
        if any(offer.allocations for offer in self.offers):
            return None
        message = "no measured device serves this load"
        if any(offer.verdict == OfferVerdict.NOT_JUDGED for offer in self.offers):
            message += ", as far as the rows tell"
        if any(offer.has_unchecked_rows for offer in self.offers):
            message += ". Some rows have no accuracy check; --allow-unchecked uses them"
        return message

    def records(self, configurations: bool = False) -> list[Row]:
        """Return a record for each offer and model, or for each configuration that was tried."""
        if configurations:
            return [as_row(r) for offer in self.offers for r in configuration_records(offer)]
        return [
            record | {"to_measure": "\n".join(commands) or None}
            for offer, commands in zip(self.offers, self.missing, strict=True)
            for record in offer_records(offer, self.load)
        ]


def show(answer: Recommendation, output: Format, configurations: bool, details: bool) -> None:
    """Print the answer. Beside records, its assumptions go to standard error."""
    details |= configurations
    offers = answer.offers if details else answer.offers[:_MOST_OFFERS]
    if output is Format.MARKDOWN and not configurations:
        _memo(answer, offers)
        return

    def draw(console: Console) -> None:
        for line in headline(answer.offers, answer.load):
            _wrapped(console, line)
        print()
        lines = [[_title(offer), *_figures(offer), _verdict(offer)] for offer in offers]
        console.print(table(["device", *_NUMBERS, "verdict"], lines, _NUMBERS))
        for offer in offers if details else ():
            print()
            _details(console, offer, answer.load, configurations)
        print()
        for sentence in _everything(answer) if details else _in_brief(answer, offers):
            _wrapped(console, sentence)

    emit(answer.records(configurations), output, _CONFIGURATIONS, draw)
    if output is not Format.TABLE:
        say("\n".join(answer.assumptions))


def _in_brief(answer: Recommendation, shown: Sequence[Offer]) -> Iterator[str]:
    yield from basis(answer.offers, answer.load) if shown else answer.assumptions[-1:]
    hidden = len(answer.offers) - len(shown)
    hint = f"--details has {f'{hidden} more offers, ' if hidden else ''}the reasons and the notes."
    if runs := len(answer.to_measure):
        hint += f" --measure makes {runs} missing {'run' if runs == 1 else 'runs'}."
    yield hint


def _everything(answer: Recommendation) -> Iterator[str]:
    yield from answer.assumptions
    yield from dict.fromkeys(f"--measure would run {run.label}." for run in answer.to_measure)


def _memo(answer: Recommendation, shown: Sequence[Offer]) -> None:
    load, *verdict = map(escaped, map(printable, headline(answer.offers, answer.load)))
    print(f"# What to buy\n\n{load}\n")
    for index, sentence in enumerate(verdict):
        print(f"{sentence}\n" if index else f"**{sentence}**\n")
    columns = ["device", *_NUMBERS, "verdict"]
    lines = ([_title(offer), *_figures(offer), _verdict(offer)] for offer in shown)
    emit([dict(zip(columns, line, strict=True)) for line in lines], Format.MARKDOWN, columns)
    others = [
        f"{_title(offer)}: {offer.reason}."
        for offer in shown[1:]
        if offer.verdict != OfferVerdict.UNDECIDED
    ]
    if hidden := len(answer.offers) - len(shown):
        others.append(f"{hidden} more offers are left out.")
    sections = {
        "Why not the others": others,
        "What it rests on": list(basis(answer.offers, answer.load)),
    }
    for heading, sentences in sections.items():
        if sentences:
            print(f"\n## {heading}\n")
            print("\n".join(f"- {escaped(printable(sentence))}" for sentence in sentences))


def _wrapped(console: Console, text: str, indent: str = "") -> None:
    wrapper = textwrap.TextWrapper(console.width, indent, indent * 2, break_on_hyphens=False)
    print(wrapper.fill(printable(text)))


def _title(offer: Offer) -> str:
    return f"{offer.product.name}, rented" if offer.way == Payment.RENT else offer.product.name


def _verdict(offer: Offer) -> str:
    return f"{offer.verdict}, {offer.basis}" if offer.basis != SizedBy.ESTIMATE else offer.verdict


def _figures(offer: Offer) -> list[Any]:
    cost, low, high = offer.cost, offer.low, offer.high
    if cost is None:
        return [None] * len(_NUMBERS)
    units, total = str(cost.units), money(cost.total)
    if low and (high is None or low.units != high.units):
        units += f" ({low.units}-{high.units if high else '?'})"
    rest = (cost.per_million, cost.samples_per_joule)
    return [units, total, *(MISSING if value is None else cell(value) for value in rest)]


def _details(console: Console, offer: Offer, load: Load, configurations: bool) -> None:
    _wrapped(console, _title(offer) + (f": {offer.reason}" if offer.reason else ""))
    listed = [offer_record(offer, demand) for demand in load.demands if offer.allocations]
    lines = [line for record in listed for line in _serving(record)]
    if listed and (frame_ms := listed[0].estimated_frame_p99_ms):
        lines.append(f"a frame's p99 is about {cell(frame_ms)} ms")
    if listed and listed[0].hardware_cost is not None:
        lines += [bill(offer, listed), f"priced by {listed[0].priced_by}"]
    lines += [f"note: {caveat}" for caveat in offer_caveats(offer)]
    left_out = sum(not option.speeds for options in offer.tried for option in options)
    if left_out and offer.allocations and not configurations:
        lines.append(f"configurations left out: {left_out} (--configurations says why)")
    for line in lines:
        _wrapped(console, line, "  ")
    if configurations:
        shown = _CONFIGURATIONS[2:]
        tried = [[getattr(record, c) for c in shown] for record in configuration_records(offer)]
        console.print(table(shown, tried, ["units"]))


def _serving(record: OfferRecord) -> Iterator[str]:
    limit = f"the binding limit is {record.binding_limit}"
    if record.binding_limit == BindingLimit.NONE:
        limit = "one unit is enough"
    place = f" on {record.placement}" if record.placement else ""
    yield f"{record.model}{place}: {record.configuration}"
    yield f"{record.model_units} needed, {record.busy:.0%} busy; {limit}"
    unit = "samples" if record.batch else "inferences"
    pace = "at its capacity" if record.capacity_per_s else "flat out"
    yield f"{pace}, one serves {cell(record.device_samples_per_s)} {unit}/s"
    if record.paced_load:
        found = f"a p99 of {cell(record.paced_p99_ms)} ms" if record.paced_p99_ms else "it kept up"
        yield f"measured: {found} with {record.paced_load}"
    if record.estimated_p99_ms is not None:
        work = "copy and compute" if record.copies_ms else "compute"
        yield (
            f"p99 about {cell(record.estimated_p99_ms)} ms = {cell(record.wait_ms)} waiting + "
            f"{cell(record.service_ms)} to {work}"
        )
