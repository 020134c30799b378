"""Lines that a terminal, PowerShell or a mail program broke at its width, joined again."""

from __future__ import annotations

import itertools
import re

_WIDTHS = range(40, 250)
_TAGGED = re.compile(r"\[[VIWEF]\](?:\s|$)")


def unwrapped(lines: list[str]) -> list[str]:
    """Left broken, a line would lose the end of a shape, or flags such as --fp16."""
    width = max(map(len, lines))
    if width not in _WIDTHS:
        return lines
    pairs = itertools.pairwise(lines)
    broken = [one for one, other in pairs if _breaks(one, other, width) and not _goes_on(one)]
    # In any log, the longest line may be followed by another program's; several are no chance.
    kinds = {found.string[found.end() :] for found in map(_TAGGED.search, broken) if found}
    kinds |= {line.partition("&&&&")[2][:8] for line in broken if len(line) == width} - {""}
    if len(kinds) < 2:
        return lines
    within_words = sum(len(line) >= width - 1 for line in broken) > 0.9 * len(broken)
    joined: list[list[str]] = []
    ours = False
    for previous, line in itertools.pairwise(["", *lines]):
        if within_words:  # A terminal drops the spaces at the end of a row.
            goes_on = len(previous) >= width - 1 and _goes_on(line)
        else:
            goes_on = _breaks(previous, line, width)
        if ours and goes_on:
            joined[-1].append(line if within_words and len(previous) == width else f" {line}")
        else:
            joined.append([line])
            ours = not _goes_on(line)
    return list(map("".join, joined))


def _goes_on(line: str) -> bool:
    return not ("&&&&" in line or _TAGGED.search(line))


def _breaks(line: str, following: str, width: int) -> bool:
    """Whether the first word of the following line would not have fitted on this one."""
    words = following.split(None, 1)
    return bool(words) and len(line) + len(words[0]) >= width and _goes_on(following)
