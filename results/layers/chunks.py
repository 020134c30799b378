"""Cuts two engines into chunks: the smallest sets of layers that cover the same nodes in both."""

from __future__ import annotations

import difflib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from scipy.special import stdtrit

from agents.worker.contract import COARSEST_TICK_MS
from results.layers.graph import MATRIX_OPERATORS
from results.layers.mapping import Charge, Layer, LayerProfile
from results.rows import is_shared
from results.schema import Row
from results.statistics import Allowance, Estimate, Spread

# Times that are closer than this are the same.
MARGIN = 0.05
# Layer times come from one process, which cannot show how a layer varies between processes. Over
# two builds of ResNet-50 on an H100, the unchanged chunks moved by up to 3.5%.
_LAYER_SPREAD = 0.022
# trtexec profiles in its own way. Its chunks of a ResNet-18 took 0.85 to 1.07 of ours on an H100,
# where the latencies agreed to 0.5%.
_PROFILER_SPREAD = 0.05
_FALSE_ALARM_RATE = 0.05
# An engine may compute a cheap node, such as a mask, afresh wherever it is needed. A node is
# taken for such a one if it turns up in this many separate places.
_RECOMPUTED = 3
_NUMBERED = re.compile(r"[A-Za-z]+_\d+")

# Each owner's index, with its keys. Owners that share a key belong to one chunk.
_Keys = dict[int, set[Hashable]]
_Member = TypeVar("_Member", int, tuple[int, int])


class ChunkVerdict(StrEnum):
    """How the candidate's part of a chunk compares with the baseline's."""

    SAME = "same"
    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "unclear"
    BASELINE_ONLY = "baseline only"
    CANDIDATE_ONLY = "candidate only"


@dataclass(frozen=True)
class ChunkPart:
    """One engine's part of a chunk. Its times include the layers charged to its owners."""

    owners: tuple[Layer, ...]
    ms: float
    reformat_ms: float
    quartiles: tuple[float, float]
    shared: bool = False  # Another program used the device.

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(name for owner in self.owners for name in owner.nodes))


@dataclass(frozen=True)
class Chunk:
    """The same nodes in two engines. It is named after its first main node."""

    number: int
    name: str
    node_count: int
    baseline: ChunkPart | None
    candidate: ChunkPart | None
    chance: float = 1  # The ratio that other builds and processes could give an unchanged chunk.

    @property
    def ratio(self) -> float | None:
        if self.baseline and self.candidate and self.baseline.ms and self.candidate.ms:
            return self.candidate.ms / self.baseline.ms
        return None

    @property
    def verdict(self) -> ChunkVerdict:
        if not self.baseline:
            return ChunkVerdict.CANDIDATE_ONLY
        if not self.candidate:
            return ChunkVerdict.BASELINE_ONLY
        fast, slow = sorted((self.baseline, self.candidate), key=lambda part: part.ms)
        if slow.ms <= fast.ms * (1 + MARGIN):
            return ChunkVerdict.SAME
        by_chance = slow.ms <= max(fast.ms * self.chance, fast.ms + COARSEST_TICK_MS)
        if by_chance or slow.shared or slow.quartiles[0] <= fast.quartiles[1]:
            return ChunkVerdict.UNCLEAR
        return ChunkVerdict.FASTER if fast is self.candidate else ChunkVerdict.SLOWER


# The baseline's part of a chunk, and the candidate's.
_Parts = tuple[ChunkPart | None, ChunkPart | None]


def cut_into_chunks(
    baseline: LayerProfile, candidate: LayerProfile, allowance: Allowance
) -> list[Chunk]:
    """Return the chunks in the baseline's execution order."""
    profiles = (baseline, candidate)
    keys = _keys_by_name(profiles) if names_agree(*profiles) else _keys_by_order(profiles)
    both = {(side, owner): own for side in (0, 1) for owner, own in keys[side].items()}
    charges = defaultdict(list)
    for side, profile in enumerate(profiles):
        for charge in profile.charges():
            charges[side, charge.owner.index].append(charge)

    def part(members: list[tuple[int, int]], side: int) -> ChunkPart | None:
        own = [charge for key in members if key[0] == side for charge in charges[key]]
        return _part(own, is_shared(profiles[side].row))

    pairs = [(part(members, 0), part(members, 1)) for members in _connected(both)]
    chance = _chance(baseline.row, candidate.row, allowance, sum(map(all, pairs)))
    chunks = []
    for number, (first, second) in enumerate(_in_order(pairs), 1):
        named, graph = (first, baseline.graph) if first else (second, candidate.graph)
        assert named
        name = graph.main_nodes(named.nodes)[0]
        chunks.append(Chunk(number, name, len(named.nodes), first, second, chance))
    return chunks


def _chance(baseline: Row, candidate: Row, allowance: Allowance, count: int) -> float:
    """Return the ratio that any of `count` unchanged chunks passes in 1 comparison of 20."""
    # Whatever a row's latency is over, its layers are those of one build in one process.
    rows = (baseline, candidate)
    spreads = [allowance.between_runs(row) for row in rows]
    if not baseline["engine_hash"] or baseline["engine_hash"] != candidate["engine_hash"]:
        spreads += map(allowance.between_builds, rows)
    if bool(baseline["imported_from"]) != bool(candidate["imported_from"]):
        spreads.append(Spread(_PROFILER_SPREAD**2))
    own = Spread(2 * _LAYER_SPREAD**2)
    error = Estimate(0, own.variance, own.freedom).widened(*spreads)
    quantile = float(stdtrit(error.freedom, 1 - _FALSE_ALARM_RATE / 2 / max(count, 1)))
    return math.exp(quantile * math.sqrt(error.variance))


def names_agree(baseline: LayerProfile, candidate: LayerProfile) -> bool:
    """Whether a name stands for the same node in both engines."""
    if baseline.graph.nodes and baseline.graph.nodes == candidate.graph.nodes:
        return True
    first, second = (
        set(profile.graph.main_nodes(name for layer in profile.layers for name in layer.nodes))
        for profile in (baseline, candidate)
    )
    shared = first & second
    if all(map(_NUMBERED.fullmatch, shared)):  # Conv_22 of two exports may be two nodes.
        return bool(shared) and len(shared) >= 0.9 * min(len(first), len(second))
    return True


def _node_names(profile: LayerProfile) -> _Keys:
    return {layer.index: set(layer.nodes) for layer in profile.layers if layer.nodes}


def _keys_by_name(profiles: Sequence[LayerProfile]) -> list[_Keys]:
    sides = [_node_names(profile) for profile in profiles]
    # A node that either engine recomputes would tie distant chunks together.
    recomputed = set().union(*map(_recomputed, sides))
    return [{owner: nodes - recomputed or nodes for owner, nodes in side.items()} for side in sides]


def _recomputed(nodes_of_owner: _Keys) -> set[Hashable]:
    places: Counter[Hashable] = Counter()
    previous: set[Hashable] = set()
    for nodes in nodes_of_owner.values():
        places.update(nodes - previous)
        previous = nodes
    return {node for node, count in places.items() if count >= _RECOMPUTED}


def _keys_by_order(profiles: Sequence[LayerProfile]) -> list[_Keys]:
    """Match layers by operator and output size. Without sizes, only a perfect match is trusted."""
    groups = [
        [[profile.layers[i] for i in group] for group in _connected(_node_names(profile))]
        for profile in profiles
    ]
    sized = all(group[0].output_size for side in groups for group in side)
    first, second = (
        [(_operators(profile, group), sized and group[0].output_size) for group in side]
        for profile, side in zip(profiles, groups, strict=True)
    )
    keys = [[(side, n) for n in range(len(groups[side]))] for side in (0, 1)]
    if sized or first == second:
        matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
        for start, other, length in matcher.get_matching_blocks():
            keys[1][other : other + length] = keys[0][start : start + length]
    return [
        {layer.index: {key} for group, key in zip(*side, strict=True) for layer in group}
        for side in zip(groups, keys, strict=True)
    ]


def _operators(profile: LayerProfile, layers: list[Layer]) -> tuple[str, ...]:
    nodes = dict.fromkeys(name for layer in layers for name in layer.nodes)
    found = [profile.graph.operator(name) or name for name in nodes]
    return tuple([operator for operator in found if operator in MATRIX_OPERATORS] or found[:1])


def _connected(keys: dict[_Member, set[Hashable]]) -> list[list[_Member]]:
    """Group the members that shared keys connect, in the order of each group's first member."""
    holders = defaultdict(list)
    for member, own in keys.items():
        for key in own:
            holders[key].append(member)
    seen, groups = set(), []
    for first in keys:
        if first not in seen:
            seen.add(first)
            group = [first]
            for member in group:  # The list grows meanwhile.
                for other in (holder for key in keys[member] for holder in holders.pop(key, ())):
                    if other not in seen:
                        seen.add(other)
                        group.append(other)
            groups.append(sorted(group))
    return groups


def _part(charges: list[Charge], shared: bool) -> ChunkPart | None:
    if not charges:
        return None
    low, high = (
        math.fsum(layer.quartiles[end] * share for layer, _, share in charges) for end in (0, 1)
    )
    return ChunkPart(
        tuple(charge.layer for charge in charges if charge.layer.nodes),
        math.fsum(charge.ms for charge in charges),
        math.fsum(charge.ms for charge in charges if charge.layer.reformat),
        (low, high),
        shared,
    )


def _in_order(pairs: list[_Parts]) -> list[_Parts]:
    """Sort by the baseline. A chunk that it lacks follows the one before it in the candidate."""
    place = {i: (part.owners[0].index, 0) for i, (part, _) in enumerate(pairs) if part}
    in_candidate = {part.owners[0].index: i for i, (_, part) in enumerate(pairs) if part}
    last = -1
    for start, i in sorted(in_candidate.items()):
        last = place.setdefault(i, (last, start + 1))[0]
    return [pairs[i] for i in sorted(place, key=place.__getitem__)]
