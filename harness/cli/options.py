"""The options that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, CallbackParam, Option

from harness.campaign.options import BY_FLAG, SharedOption
from harness.cli.completion import completer
from harness.ssh.gateway import pythons_on_host
from results.errors import InputError
from results.output import Format

Command = Callable[..., None]


def _declared(flag: str) -> Any:
    """Return Typer's form of one of the options of `run`."""
    option = BY_FLAG[flag]
    spellings = filter(None, (flag, option.alias))
    return Option(
        *spellings,
        metavar=option.metavar,
        help=option.help,
        show_default=False,
        autocompletion=completer(flag, option.metavar),
    )


def refuse_empty(values: Mapping[str, object]) -> None:
    """An unset variable in `--address "$HEAD"` must not have this machine measured instead."""
    for flag in (flag for flag, value in values.items() if value == ""):
        raise InputError(f"{flag} is empty. Fill it in, or leave it out")


def output_file(help: str) -> Any:
    """Return an option that names a file to write."""
    return Option(metavar="FILE", help=help, callback=_spare_inputs)


def _spare_inputs(parameter: CallbackParam, path: Path | None) -> Path | None:
    """`--trace models/*.onnx` takes the first model for the flag's file, and would destroy it."""
    if path and path.is_file():
        from harness.campaign.search import is_model_file, is_yaml_file

        if is_model_file(path) or is_yaml_file(path):
            flag = parameter.opts[0]
            raise InputError(
                f"{flag} would write to {path}, which is a model or a campaign. "
                f"Put the name of another file after {flag}"
            )
    return path


def with_options(group: Sequence[SharedOption]) -> Callable[[Command], Command]:
    """Give a command a group of options in place of its parameter `options`.

    That parameter gets the values of those that the user gave, by flag.
    """

    def parameter(option: SharedOption) -> inspect.Parameter:
        return inspect.Parameter(
            option.keyword,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if option.typed_as is bool else None,
            annotation=Annotated[option.typed_as, _declared(option.flag)],
        )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**given: Any) -> None:
            values = {option.flag: given.pop(option.keyword) for option in group}
            refuse_empty(values)
            command(options={flag: value for flag, value in values.items() if value}, **given)

        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command, eval_str=True).parameters.items():
            keyword = own.replace(kind=own.KEYWORD_ONLY)
            parameters += map(parameter, group) if name == "options" else [keyword]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {entry.name: entry.annotation for entry in parameters}
        return expanded

    return decorate


DEFAULT_STORE = Path("trtfleet-store")
Many = list[str] | None

Target = Annotated[Path, Argument(metavar="CAMPAIGN.yaml|MODEL.onnx", show_default=False)]
TARGETS = "CAMPAIGN.yaml|FILE|FOLDER|GLOB..."
Targets = Annotated[list[Path], Argument(metavar=TARGETS, show_default=False)]
StorePath = Annotated[
    Path, Option("--store", envvar="TRTFLEET_STORE", metavar="DIR", help="The folder of results.")
]
Output = Annotated[Format, Option("--format", case_sensitive=False, help="How to print tables.")]
Where = Annotated[
    Many,
    Option("--where", metavar="SELECTOR", help="Only rows that match. Repeat it to add more."),
]
Run = Annotated[
    str | None,
    Option("--run", metavar="ID", help="Only this run; a unique part of its id will do."),
]

# Those options of `run` that other commands take singly.
Address = Annotated[str | None, _declared("--address")]
Runtimes = Annotated[Many, _declared("--runtime")]
FleetFile = Annotated[Path | None, _declared("--fleet")]
Wait = Annotated[str | None, _declared("--wait-for-devices")]
Devices = Annotated[Many, _declared("--devices")]
Precision = Annotated[Many, _declared("--precision")]
Backend = Annotated[Many, _declared("--backend")]
Samples = Annotated[Many, _declared("--samples")]
Passes = Annotated[str | None, _declared("--passes")]
Seconds = Annotated[str | None, _declared("--seconds")]


def pairs(flag: str, entries: Many, example: str) -> dict[str, str]:
    """Parse the `KEY=VALUE` entries of a repeatable flag."""
    found: dict[str, str] = {}
    for entry in entries or ():
        key, equals, value = (part.strip() for part in entry.partition("="))
        if not (key and equals and value):
            raise InputError(f"{flag} {entry}: write it as in {flag} {example}")
        if found.setdefault(key, value) != value:
            raise InputError(f"{flag} sets '{key}' twice; keep one")
    return found


def runtime_pythons(entries: Many) -> dict[str, str]:
    """Parse `--runtime`, and return the absolute path of each Python by its runtime's name."""
    return pythons_on_host(pairs("--runtime", entries, "trt10=/opt/trt10/bin/python"))
