"""The values that a shell offers for flags whose choices Typer does not know."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

_LISTED = re.compile(r"[a-z-]+(\|[a-z-]+)+")


def campaign_choices(kind: str) -> Sequence[str]:
    """The words that a campaign allows for one of the types in `fields`."""
    from harness.campaign import fields

    return get_args(get_args(getattr(fields, kind))[0])


def _axes() -> Sequence[str]:
    from results.decide.compare import AXES

    return list(AXES)


# By flag, or else by metavar. They are functions, so that `--help` imports none of this.
_CHOICES: dict[str, Callable[[], Sequence[str]]] = {
    "--precision": partial(campaign_choices, "Precision"),
    "--backend": partial(campaign_choices, "Backend"),
    "--preset": partial(campaign_choices, "Preset"),
    "--arrivals": partial(campaign_choices, "Arrivals"),
    "AXIS": _axes,
}


def offer_choices(parameter: Any) -> None:
    metavar = parameter.metavar or ""
    choices = _CHOICES.get(parameter.opts[0]) or _CHOICES.get(metavar)

    def complete(_context: Any, _parameter: Any, typed: str) -> list[str]:
        *before, last = typed.split(",") if metavar == "LIST" else [typed]
        known = choices() if choices else metavar.split("|")
        fitting = (each for each in known if each.startswith(last) and each not in before)
        return [",".join([*before, each]) for each in fitting]

    if choices or _LISTED.fullmatch(metavar):
        # This is where `Option(autocompletion=...)` ends up, which each flag would have to repeat.
        parameter._custom_shell_complete = complete
