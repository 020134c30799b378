"""The options of `plan`, `run` and `export`, declared once for the command line and for Python.

`--help` imports this module, so it has to stay light.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

from agents.paths import expand_user
from results.errors import InputError, unknown

# The value of each option that was given, by its flag. A repeatable option's value is a list.
Options = Mapping[str, Any]

_REPEATABLE = list[str] | None
NOTIFY_VARIABLE = "TRTFLEET_NOTIFY"


@dataclass(frozen=True)
class SharedOption:
    """One option. In Python it is a keyword: the flag without its dashes, as in `batch_sizes`."""

    flag: str
    metavar: str | None  # A switch has none.
    help: str
    key: str | None = None  # The campaign's setting that it overrules, as in `timing.passes`.
    typed_as: Any = str | None
    alias: str | None = None  # Another spelling of the flag.

    @property
    def keyword(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def _switch(flag: str, help: str, key: str | None = None) -> SharedOption:
    return SharedOption(flag, None, help, key, bool)


def _many(flag: str, metavar: str, help: str, key: str | None = None) -> SharedOption:
    return SharedOption(flag, metavar, help, key, _REPEATABLE)


def _range_end(end: str, help: str) -> SharedOption:
    return SharedOption(f"--{end}-shapes", "SPEC", help, "profiles", alias=f"--{end}Shapes")


_one = SharedOption
# In the order of `--help`.
RUN_OPTIONS = (
    _many(
        "--precision", "LIST", "Of fp32, tf32, fp16, bf16, int8, fp8, best and as-is.", "precisions"
    ),
    _many("--dim", "NAME=SIZES", "Sizes of a dimension, as in batch=1,8.", "dims"),
    _many("--input", "NAME=VALUES", "The values of an input, as in sr=16000.", "inputs"),
    _many("--shapes", "SPEC", "Shapes to time, as in ids:1x128,mask:1x128.", "shapes"),
    _range_end("min", "The profile's smallest shapes."),
    _range_end("opt", "The shapes to optimize for."),
    _range_end("max", "The profile's largest shapes."),
    _many("--samples", "GLOB", "Real inputs: .npy, .npz or Polygraphy JSON.", "samples"),
    _one("--batch-sizes", "LIST", "Batch sizes, as in 2,8.", "batch_sizes"),
    _one("--batch-axis", "N|none", "The first input's axis that holds the batch.", "batch_axis"),
    _one("--name", "NAME", "What rows call the model, if there is one.", "name"),
    _one("--modelopt", "PYTHON", "Convert to int8 and fp8 with its Model Optimizer.", "modelopt"),
    _one("--profiles", "auto|per-shape", "One range over all shapes, or one for each.", "profiles"),
    _one(
        "--engines", "per-profile|multi-profile", "An engine for each profile, or one.", "engines"
    ),
    _many("--backend", "LIST", "Of tensorrt and onnxruntime.", "backends"),
    _many(
        "--devices", "SELECTOR", "As in kind=gpu,memory_gb>=24. Repeat it to add more.", "devices"
    ),
    _one("--address", "HOST:PORT", "Use this cluster, or ssh://HOST's, not this machine alone."),
    _many("--runtime", "NAME=PYTHON", "Offer another Python environment. Repeatable."),
    _one("--fleet", "FILE", "The hosts to expect, as YAML or CSV.", typed_as=Path | None),
    _one("--wait-for-devices", "TIME", "Wait this long for absent devices, as in 10m."),
    _one("--deadline", "TIME", "Stop by then, as in 6h or 07:00."),
    _one("--preset", "NAME", "quick, default, thorough or sustained.", "timing.preset"),
    _one(
        "--interval",
        "PERCENT",
        "Measure until the interval is this narrow (±).",
        "timing.interval_pct",
    ),
    _one("--passes", "N", "Fix the number of processes that time it.", "timing.passes"),
    _one("--seconds", "S", "Fix each pass's sampling time at a shape.", "timing.seconds"),
    _one("--streams", "N", "Inferences under way at once.", "timing.streams"),
    _switch("--cold-l2", "Flush the GPU's L2 before each inference.", "timing.cold_l2"),
    _one("--rebuilds", "N", "Build each engine N times, uncached.", "rebuilds"),
    _switch("--energy", "Measure the energy of an inference too.", "energy"),
    _one("--sources", "N", "Serve N paced sources too, with --fps.", "paced.sources"),
    _one("--fps", "F", "Requests a second from each source.", "paced.fps"),
    _one("--arrivals", "KIND", "staggered, synchronised or poisson.", "paced.arrivals"),
    _one("--capacity", "TIME", "Find the highest rate with a p99 within TIME.", "capacity"),
    _switch("--layers", "Time each layer too, in a pass of its own.", "layers"),
    _one("--build-timeout", "TIME", "How long a build may take.", "timeouts.build_s"),
    _one("--step-timeout", "TIME", "How long a check or a pass may take.", "timeouts.step_s"),
    _switch("--resume", "Do what this campaign's latest run lacks."),
    _many("--label", "KEY=VALUE", "Record this with the run, for selectors. Repeatable."),
    _one("--notify", "URL", f"Post the outcome to this webhook, or to {NOTIFY_VARIABLE}."),
)
_ONLY_TO_RUN = ("--wait-for-devices", "--deadline", "--resume", "--notify")
PLAN_OPTIONS = tuple(option for option in RUN_OPTIONS if option.flag not in _ONLY_TO_RUN)
CAMPAIGN_OPTIONS = tuple(option for option in RUN_OPTIONS if option.key)
BY_FLAG = {option.flag: option for option in RUN_OPTIONS}

# A keyword takes all its values at once, so it may be plural too.
_PLURALS = {
    "precisions": "precision",
    "backends": "backend",
    "dims": "dim",
    "inputs": "input",
    "labels": "label",
    "runtimes": "runtime",
}


def from_keywords(keywords: Mapping[str, Any], group: Iterable[SharedOption]) -> Options:
    """Return the options that Python keywords give. None stands for an option left out."""
    known = {option.keyword: option for option in group}
    options: dict[str, Any] = {}
    for keyword, value in keywords.items():
        option = known.get(_PLURALS.get(keyword, keyword))
        if option is None:
            raise InputError(unknown("keyword", keyword, known))
        if value is None:
            continue
        if option.flag in options:
            raise InputError(f"`{option.keyword}` and `{option.keyword}s` are one option; keep one")
        value = plain_value(value)
        if option.typed_as == _REPEATABLE and not isinstance(value, list | dict):
            value = [value]
        if value in ([], {}, ""):
            raise InputError(f"`{keyword}` is empty; fill it in or leave it out")
        options[option.flag] = value
    return options


def plain_value(value: Any) -> Any:
    """Turn paths, times, ranges, arrays and the like into values that a campaign could hold."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime | time):
        return value.isoformat(timespec="minutes" if isinstance(value, time) else "seconds")
    if isinstance(value, type):  # As in np.float16, which is not a word that we know.
        return value.__name__
    if is_mapping(value):
        return {key: plain_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's and pandas'.
        return plain_value(value.tolist())
    return [plain_value(item) for item in value] if isinstance(value, Iterable) else value


def is_mapping(value: Any) -> bool:
    """Tell whether the value maps names to values, as a pandas Series with names does too."""
    named = hasattr(value, "to_dict") and any(isinstance(key, str) for key in value.keys())  # noqa: SIM118
    return named or isinstance(value, Mapping)


def find_pythons(runtimes: Mapping[str, str]) -> dict[str, str]:
    """Return the absolute path of the Python of each runtime that `--runtime` names."""
    pythons = {}
    for name, python in runtimes.items():
        try:
            pythons[name] = find_python(python, Path())
        except InputError as error:
            raise InputError(f"--runtime {name}: {error}") from None
    return pythons


def find_python(python: str, folder: Path) -> str:
    """Return the absolute path of a program on PATH, or of one that is relative to `folder`."""
    found = shutil.which((folder / expand_user(python)).absolute() if "/" in python else python)
    if found is None:
        raise InputError(f"{python} is not a program. Name a Python executable")
    return str(Path(found).absolute())  # Not resolved: that would leave its venv.
