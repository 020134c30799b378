"""Present a check's findings: in a terminal, as a job summary in Markdown, and as JUnit XML."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from textwrap import TextWrapper
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from results.check.findings import (
    Acceptance,
    Aspect,
    CheckOutcome,
    CheckResult,
    Finding,
    Reason,
    Verdict,
)
from results.check.options import CheckOptions
from results.check.rules import fails_though_unclear, outcome_of, speed_metric
from results.columns import COLUMNS
from results.output import Format, cell, emit, escaped, printable, say
from results.rows import grouped, groups_by
from results.schema import Row
from results.tables import table
from results.work import asked_shapes

_STYLES = {Verdict.REGRESSION: "red", Verdict.FASTER: "green", Verdict.STEADY: "green"}
# A job summary holds 1 MiB, and nobody reads more than this.
_MOST_SHOWN = 50
_MOST_STEADY_SHOWN = 20
_MOST_DROPPED_SHOWN = 10
_MOST_ERRORS_SHOWN = 3
_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def show_check(result: CheckResult, output: Format) -> None:
    """Print the findings on standard output, and what does not fit the format on standard error."""
    if output is Format.MARKDOWN:
        print(_markdown(result))
    else:
        emit(result.records, output, ["verdict"], lambda console: _draw(console, result))
    if output in (Format.JSON, Format.CSV):
        for remark in _remarks(result):
            say("\n  ".join(remark))
    if output is not Format.TABLE:
        say(headline(result))
    unclear = (f for f in result.findings if f.verdict is Verdict.UNCLEAR)
    if any(not f.rechecks and f.reason is not Reason.OTHER_CAMPAIGN for f in unclear):
        say("`trtfleet run --check` measures what is unclear again")
    if result.outcome is CheckOutcome.UNCLEAR_STRICT:
        say(f"What is unclear fails this check. If it is meant, {_accepting(result)}")
    if run_id := result.last_measured_run:
        say(f"That run is an import. `trtfleet check --run {run_id}` judges the last measured")


def show_acceptance(acceptance: Acceptance) -> None:
    say(f"Run {acceptance.run_id} is now the baseline of {acceptance.series} series")
    if lost := acceptance.lost:
        devices = ", ".join(dict.fromkeys(row["device"] or row["device_model"] for row in lost))
        say(
            f"Warning: it did not measure {len(lost)} series of {devices}. They keep their "
            "baseline, so accept a run that has them too"
        )


def describe_finding(finding: Finding) -> list[str]:
    """Put a finding in words: its numbers, its reason, when it began and what changed with it."""
    causes = finding.causes_text()
    sentences = (
        _numbers(finding) if finding.value is not None else None,
        finding.reason_text(),
        _onset(finding) if finding.since else None,
        f"changed with it: {causes}" if causes else None,
    )
    return list(filter(None, sentences))


def _numbers(finding: Finding) -> str:
    evidence = []
    if finding.noise:
        evidence.append(f"noise {finding.noise:.1%}")
    if finding.nights:
        evidence.append(f"{finding.nights} earlier {'run' if finding.nights == 1 else 'runs'}")
    if finding.rechecks:
        evidence.append(f"measured {finding.rechecks} more times")
    assert finding.metric
    column, change = COLUMNS[finding.metric.column], f"{finding.aspect} {_percent(finding)}".strip()
    now, then = column.text(finding.value), column.text(finding.baseline)
    unit = "ms" if column.name.endswith("_ms") else column.heading
    if finding.aspect is Aspect.ACCURACY:
        unit = f"of {unit}"
    elif finding.aspect is Aspect.COPIES:
        unit = f"{unit} to {column.heading}"
    sentence = f"{change}: {now} {unit} against {then}"
    return f"{sentence} ({', '.join(evidence)})" if evidence else sentence


def _onset(finding: Finding) -> str:
    when = "in this run" if finding.since == finding.row["run_id"] else f"in run {finding.since}"
    if finding.unseen:
        when = f"after run {finding.last_good}, and was first seen {when}"
    article = "perhaps a" if finding.verdict is Verdict.UNCLEAR else "a"
    return f"{article} {finding.onset} that began {when}"


def _percent(finding: Finding) -> str:
    return "" if finding.ratio is None else f"{finding.ratio - 1:+.1%}"


def case_name(row: Row) -> str:
    runtime = None if row["runtime"] == "default" else row["runtime"]
    case = [row["model"], row["precision"], row["profile"], asked_shapes(row)]
    place = [row["device"] or row["device_model"], row["concurrency"], runtime, row["backend"]]
    return " on ".join(" ".join(filter(None, part)) for part in (case, place))


def headline(result: CheckResult) -> str:
    counts = Counter(finding.verdict for finding in result.findings)
    tally = ", ".join(
        f"{count} {verdict}{'s' if verdict is Verdict.REGRESSION and count > 1 else ''}"
        for verdict, count in counts.items()
    )
    if set(counts) <= {Verdict.UNJUDGED}:
        tally = f"nothing to compare ({tally})" if tally else "nothing to compare"
    return f"Run {result.run_id} against {result.against}: {tally}"


def _remarks(result: CheckResult) -> list[list[str]]:
    """List what the check did not cover. Each remark is a sentence followed by its items."""
    remarks = _unjudged(result.findings), _other_units(result.findings), _dropped(result)
    return list(filter(None, remarks))


def _other_units(findings: list[Finding]) -> list[str]:
    rows = [finding.row for finding in findings if finding.other_units]
    if not rows:
        return []
    lead = f"{len(rows)} series {'was' if len(rows) == 1 else 'were'} compared with other units:"
    devices = Counter(f"{row['device']} ({row['device_model']})" for row in rows)
    return [lead, *(f"{n} series on {name}" for name, n in devices.most_common(_MOST_SHOWN))]


def _unjudged(findings: list[Finding]) -> list[str]:
    unjudged = [finding for finding in findings if finding.verdict is Verdict.UNJUDGED]
    if not unjudged:
        return []
    count, total = len(unjudged), len({finding.row["measurement_id"] for finding in findings})
    lead = f"{count} of {total} series {'was' if count == 1 else 'were'} not judged"
    if count < total:
        lead += ", which fails no check, even with --strict"
    reasons = Counter(finding.reason_text(with_error=False) for finding in unjudged)
    return [f"{lead}:", *(f"{number} series: {why}" for why, number in reasons.most_common())]


def _accepting(result: CheckResult) -> str:
    """The judged run need not be the latest, as after a merge."""
    return f"`trtfleet check --accept {result.run_id}`"


def _dropped(result: CheckResult) -> list[str]:
    if not (rows := result.dropped):
        return []
    verb = "is" if len(rows) == 1 else "are"
    remark = [f"{len(rows)} series of earlier runs {verb} no longer planned:"]
    for row in rows[:_MOST_DROPPED_SHOWN]:
        remark.append(f"{case_name(row)}, last good in run {row['run_id']}")
    if len(rows) > _MOST_DROPPED_SHOWN:
        remark.append(f"and {len(rows) - _MOST_DROPPED_SHOWN} more")
    remark.append(f"If that is meant, {_accepting(result)}. If a model has a new name,")
    remark[-1] += " `trtfleet check --rename OLD=NEW` carries its history over."
    return remark


def _notable(result: CheckResult) -> tuple[list[Finding], str | None]:
    """Return the findings to tell one by one, and a sentence about any that do not fit."""
    # The remarks count the unjudged and the dropped series. An error is worth its own lines.
    quiet = (Verdict.STEADY, Verdict.ACCEPTED, Verdict.UNJUDGED)
    notable = [
        f for f in result.findings if f.verdict not in quiet and f.reason is not Reason.NOT_PLANNED
    ]
    notable += [f for f in result.findings if f.verdict is Verdict.UNJUDGED and f.error][
        :_MOST_ERRORS_SHOWN
    ]
    hidden = len(notable) - _MOST_SHOWN
    more = f"And {hidden} more, which `--format csv` lists." if hidden > 0 else None
    return notable[:_MOST_SHOWN], more


def _draw(console: Console, result: CheckResult) -> None:
    wrapper = TextWrapper(console.width, "  ", "    ")

    def indented(lines: list[str]) -> str:
        return "".join(wrapper.fill(printable(line)) + "\n" for line in lines)

    notable, more = _notable(result)
    for finding in notable:
        verdict = (finding.verdict.value, _STYLES.get(finding.verdict, "yellow"))
        console.print(Text.assemble(verdict, " ", printable(case_name(finding.row))))
        console.print(indented(describe_finding(finding)) or "\n")
    if more:
        console.print(more + "\n")
    steady = [finding for finding in result.findings if finding.verdict is Verdict.STEADY]
    tables = groups_by(steady, lambda finding: speed_metric(finding.row).column)
    for column, own in tables.items() if len(steady) <= _MOST_STEADY_SHOWN else ():
        numbers = [COLUMNS[column].heading, "baseline", "change", "noise"]
        rows = (
            [case_name(f.row), f.value, f.baseline, _percent(f), f.noise and f"{f.noise:.1%}"]
            for f in own
        )
        console.print(table(["steady", *numbers], rows, numbers), "")
    for lead, *items in _remarks(result):
        console.print(f"{lead}\n{indented(items)}")
    console.print(printable(headline(result)))


def _markdown(result: CheckResult) -> str:
    heading = outcome_of(result.findings, strict=False)
    lines = [f"### trtfleet check: {heading}", "", _as_markdown(headline(result))]
    notable, more = _notable(result)
    if notable:
        lines += ["", "| verdict | case | finding |", "| --- | --- | --- |"]
    for finding in notable:
        told = "<br>".join(map(_as_markdown, describe_finding(finding)))
        lines.append(f"| {finding.verdict} | {_as_markdown(case_name(finding.row))} | {told} |")
    if more:
        lines += ["", more]
    for lead, *items in _remarks(result):
        lines += ["", lead, "", *(f"- {_as_markdown(item)}" for item in items)]
    return "\n".join(lines)


def _as_markdown(text: str) -> str:
    return escaped(cell(text))


def write_ci_files(result: CheckResult, options: CheckOptions) -> None:
    """Write the JUnit file and add to the Markdown summary, if the options name them."""
    if options.junit or options.summary:
        _write(options, _junit_suite(result, options.strict), _markdown(result))


@contextlib.contextmanager
def ci_files_guard(options: CheckOptions) -> Iterator[None]:
    """Keep an earlier JUnit file from passing for this check's, however the block ends.

    The file holds an error until `write_ci_files` replaces it. An exception is written to both.
    """
    _write(options, _unfinished_suite("it was stopped, or is still running"), None)
    try:
        yield
    except Exception as error:
        summary = f"### trtfleet check: did not finish\n\n{_as_markdown(str(error))}"
        with contextlib.suppress(OSError):
            _write(options, _unfinished_suite(str(error)), summary)
        raise


def _write(options: CheckOptions, suite: ElementTree.Element, summary: str | None) -> None:
    if options.junit:
        options.junit.parent.mkdir(parents=True, exist_ok=True)
        options.junit.write_bytes(_junit_document(suite))
    if options.summary and summary:
        options.summary.parent.mkdir(parents=True, exist_ok=True)
        with options.summary.open("a", encoding="utf-8") as file:
            file.write(summary + "\n")


def _junit_suite(result: CheckResult, strict: bool) -> ElementTree.Element:
    """Make a test of each series. Whatever makes the exit status other than 0 fails or errs."""
    tags = {
        Verdict.REGRESSION: "failure",
        Verdict.ABSENT: "error",
        Verdict.UNCLEAR: "skipped",
        Verdict.UNJUDGED: "skipped",
    }
    suite = ElementTree.Element("testsuite", name="trtfleet check", id=_as_xml(result.run_id))
    for findings in grouped(result.findings, lambda finding: finding.row["measurement_id"]):
        row, verdict = findings[0].row, findings[0].verdict  # The gravest decides.
        case = _add(suite, "testcase", classname=row["model"], name=case_name(row))
        told = [sentence for finding in findings for sentence in describe_finding(finding)]
        fails = any(fails_though_unclear(finding, strict) for finding in findings)
        if tag := "failure" if fails else tags.get(verdict):
            # An absent device's stored reason starts with the verdict already.
            first = (sentence.removeprefix(f"{verdict}: ") for sentence in told[:1])
            _add(case, tag, "\n".join(told), message=": ".join([verdict, *first]))
        else:
            _add(case, "system-out", "\n".join([verdict, *told]))
    if all(finding.verdict is Verdict.UNJUDGED for finding in result.findings):
        case = _add(suite, "testcase", classname="trtfleet", name="something to compare")
        _add(case, "error", message=headline(result))
    if remarks := _remarks(result):
        _add(suite, "system-out", "\n".join("\n  ".join(remark) for remark in remarks))
    return suite


def _unfinished_suite(why: str) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name="trtfleet check")
    case = _add(suite, "testcase", classname="trtfleet", name="the check finishes")
    _add(case, "error", message=why)
    return suite


def _junit_document(suite: ElementTree.Element) -> bytes:
    suite.set("tests", str(len(suite.findall("testcase"))))
    for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(name, str(len(suite.findall(f"*/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: str
) -> ElementTree.Element:
    cleaned = {key: _as_xml(value) for key, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, cleaned)
    element.text = _as_xml(text)
    return element


def _as_xml(text: str) -> str:
    return _NOT_IN_XML.sub(" ", text)
