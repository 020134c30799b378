"""Which layers a build put on the DLA, and which on the GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from results.trtexec.transcript import Line

_HEADING = re.compile(r"-+ Layers [Rr]unning on (DLA|GPU)")
_TAGGED = re.compile(r"\[(Dla|Gpu)Layer\] ?(.*)")
_BUILT = re.compile(r"Layer\(DLA\): (.+?), Tactic|Name: (.+?), LayerType: DLA\b")


@dataclass(frozen=True)
class Placement:
    """`dla` and `gpu` are the builder's lists; `built` names the engine's DLA layers, if shown."""

    dla: tuple[str, ...]
    gpu: tuple[str, ...]
    built: tuple[str, ...]

    @property
    def lists_subgraphs(self) -> bool:
        """TensorRT 8 lists each subgraph, in braces; 10 lists each layer within them."""
        return all(map(is_subgraph, self.dla))

    @property
    def subgraphs(self) -> tuple[str, ...] | None:
        return self.dla if self.lists_subgraphs else self.built or None


def is_subgraph(name: str) -> bool:
    """The DLA runs only these, but the GPU's compiler makes them too."""
    return name.startswith("{")


def read_placement(lines: Sequence[Line]) -> Placement | None:
    lists: dict[str, list[str]] = {}
    for index, line in enumerate(lines):
        if heading := _HEADING.match(line.text):
            # TensorRT 7 puts a whole list on the next line, with a comma after each name.
            following = lines[index + 1].text if index + 1 < len(lines) else ""
            untagged = following.endswith(",") and not _TAGGED.match(following)
            lists[heading[1]] = _names(following) if untagged else []
        elif tagged := _TAGGED.match(line.text):
            lists.setdefault(tagged[1].upper(), []).append(tagged[2].rstrip(", "))
    # With half of the lists, as in a log's tail, a count of none would be a guess.
    if len(lists) < 2 or not any(lists.values()):
        return None
    built = (found[1] or found[2] for line in lines if (found := _BUILT.match(line.text)))
    return Placement(tuple(lists["DLA"]), tuple(lists["GPU"]), tuple(dict.fromkeys(built)))


def _names(text: str) -> list[str]:
    names, depth, start = [], 0, 0
    for mark in re.finditer(r"[(){}\[\],]", text):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if mark[0] == "," and depth == 0:
            names.append(text[start : mark.start()].strip())
            start = mark.end()
    return names
