"""Damaged files are moved out of their table, where they would stop pandas and DuckDB too."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping

from results.store.files import TableFolder
from results.store.places import Folder, Place

log = logging.getLogger("trtfleet")

_ASIDE = "damaged"


class Damage:
    def __init__(self, place: Place) -> None:
        self._place, self._named = place, set[str]()

    def found(self, file: str) -> None:
        if file in self._named:
            return
        self._named.add(file)
        place, moved = self._place, ""
        if isinstance(place, Folder):
            with contextlib.suppress(OSError):  # A store may be read-only.
                place.move(file, f"{_ASIDE}/{file}")
                moved = f". It is set aside in {place}/{_ASIDE}"
        log.warning("%s/%s is damaged or not ours, so its rows are left out%s", place, file, moved)

    def review(self, folder: Folder, tables: Mapping[str, TableFolder]) -> None:
        """Name what is set aside, as long as it is there. What was only half copied goes back."""
        for name, table in tables.items():
            for aside in folder.names(f"{_ASIDE}/{name}"):
                with contextlib.suppress(OSError):
                    if table.is_sound(folder.read(aside)):
                        folder.move(aside, aside.removeprefix(f"{_ASIDE}/"))
                        continue
                log.warning(
                    "%s/%s is damaged, so its rows are left out. Merge a sound copy of the store "
                    "if there is one, and delete the file",
                    *(folder, aside),
                )
