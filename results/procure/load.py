"""The inputs of a purchase: the load to serve, the products on offer, and their terms."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from inventory import ONE_MODULE
from results.columns import COLUMNS
from results.procure.variants import hardware_of, variant_names
from results.rows import groups_by, names_no_model
from results.schema import Row


@dataclass(frozen=True)
class Demand:
    """One model's load. `rate` is samples a second in all; without `sources`, they are random."""

    model: str
    rate: float
    sources: int | None = None
    p99_ms: float | None = None
    frame_p99_ms: float | None = None  # The limit of the pipeline in which it is a stage.

    @property
    def limit_ms(self) -> float | None:
        """The longest that the model may take by itself."""
        return min(filter(None, (self.p99_ms, self.frame_p99_ms)), default=None)

    def on_one_of(self, servers: int) -> Demand:
        """Return the busiest server's share. A source is never split between servers."""
        if self.sources is None:
            return replace(self, rate=self.rate / servers)
        own = math.ceil(self.sources / servers)
        return replace(self, rate=self.rate * own / self.sources, sources=own)


@dataclass(frozen=True)
class Load:
    """The load of all models, and the conditions under which it is served."""

    demands: tuple[Demand, ...]
    headroom: float = 0.2  # The share of each unit's time that stays free.
    years: float = 3
    electricity: float | None = None  # The price of a kWh.
    spares: int = 0  # Units that are paid for, but serve nothing and draw no power.


@dataclass(frozen=True)
class Claim:
    """Somebody else's figure for a device that was not measured here."""

    rate: float  # The samples a second, of all models together, that a unit serves in the limits.
    source: str


@dataclass(frozen=True)
class Terms:
    """The prices and limits that the user gives for one product. None is unknown, never free."""

    price: float | None = None
    price_per_hour: float | None = None
    watts: float | None = None
    host_price: float | None = None
    host_watts: float | None = None
    devices_per_host: int = 1
    max_sources: int | None = None
    slices: int = 1  # The MIG slices in a unit.
    whole_hosts: bool = False  # The prices are of a host with all of its devices.
    priced_by: str | None = None
    claim: Claim | None = None
    # What the name stood for in the whole store, so that a selector cannot change its sense.
    hardware: frozenset[Hashable] = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class Product:
    """A thing to buy: a device model, a whole Jetson, or a card split into like MIG slices."""

    name: str
    rows: tuple[Row, ...]

    @property
    def is_jetson(self) -> bool:
        return any(row["family"] == "jetson" for row in self.rows)

    @property
    def is_computer(self) -> bool:
        """Whether it is a GPU and its host in one, as a Jetson or a GB10 is."""
        return any(row["family"] in ONE_MODULE for row in self.rows)

    @property
    def needs_host(self) -> bool:
        return self.rows[0]["kind"] != "cpu" and not self.is_computer

    @property
    def card(self) -> str | None:
        """The GPU that this is a MIG slice of, if it is one."""
        return re.sub(r" MIG\b.*", "", self.name) if is_slice(self.rows[0]) else None

    @property
    def slices_seen(self) -> int:
        """The most such slices that one run found on one card."""
        cards: dict[tuple[str, str], set[str]] = {}
        for row in self.rows:
            card = row["device"].rpartition("-mig")[0]
            cards.setdefault((row["run_id"], card), set()).add(row["device"])
        return max(map(len, cards.values()))


def products(rows: Sequence[Row], terms: Mapping[str, Terms] | None = None) -> list[Product]:
    """Group rows by the product that they were measured on, under the names that `terms` uses."""
    names: dict[Hashable, str] = {}
    for name, own in groups_by(rows, product_name).items():
        if name:
            names |= (
                dict.fromkeys(map(hardware_of, own), name)
                if is_slice(own[0])
                else variant_names(name, own)
            )
    names |= {piece: name for name, given in (terms or {}).items() for piece in given.hardware}
    found = groups_by(filter(product_name, rows), lambda row: names[hardware_of(row)])
    return [Product(name, tuple(own)) for name, own in found.items()]


def unmeasured_product(name: str) -> Product:
    """Return a product that has only a name. Unless that says Jetson, it is a card."""
    family = "jetson" if "jetson" in name.lower() else None
    row = dict.fromkeys(COLUMNS) | {"device_model": name, "kind": "gpu", "family": family}
    return Product(name, (row,))


def product_name(row: Row) -> str | None:
    """Name the row's product, or return None: an imported "Orin" could be any of several."""
    name = row["device_model"]
    if not name or (row["imported_from"] and names_no_model(name)):
        return None
    if is_slice(row) and " MIG" not in name:  # It must never pass for the whole card.
        return f"{name} MIG {row['memory_gb'] or 0:g}gb"
    return re.sub(r" (DLA|CPU)$", "", name) if row["family"] == "jetson" else name


def is_slice(row: Row) -> bool:
    return "-mig" in (row["device"] or "").rpartition("/")[2]
