"""Paths as users write them."""

from __future__ import annotations

import os
from pathlib import Path


def expand_user(path: str) -> Path:
    """As a shell does it: `~x` stays as it is if there is no user x, where Path's method raises."""
    return Path(os.path.expanduser(path.replace("\0", " ")))  # noqa: PTH111
