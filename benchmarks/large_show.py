"""CPU time and memory of `show --all` as CSV and JSON, as a store of 200 series gets more nights.

python -m benchmarks.large_show [--nights 250 1000] [--folder DIR]

A --folder keeps the stores for the next time. Exits 1 if the last size takes over 10 s of CPU or
500 MB, or if the time grows faster than the store.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.large_store import timed, write_store

SERIES, TARGET_S, TARGET_MB = 200, 10, 500


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, nargs="+", default=[250, 1000])
    parser.add_argument("--folder", type=Path)
    given, met = parser.parse_args(), True
    program, growth = Path(sys.executable).with_name("trtfleet"), given.nights[-1] / given.nights[0]
    with tempfile.TemporaryDirectory() as scratch:
        stores = {nights: Path(given.folder or scratch, str(nights)) for nights in given.nights}
        for nights, store in stores.items():
            if not store.exists():
                with ProcessPoolExecutor(1) as pool:  # A child's peak starts from its parent's.
                    pool.submit(write_store, store, SERIES, nights).result()
        for output in ("csv", "json"):
            costs = []
            for nights, store in stores.items():
                cost = timed([program, "show", "--all", "--format", output, "--store", store])
                assert cost.status == 0
                print(f"{nights:,} nights, {output}: {cost.cpu_s:.1f} s, {cost.peak_mb:.0f} MB")
                costs.append(cost)
            first, last = costs[0], costs[-1]
            time, memory = last.cpu_s / first.cpu_s, last.peak_mb / first.peak_mb
            print(
                f"{growth:g} times the nights: {time:.1f} times the time, {memory:.2f} the memory"
            )
            met &= last.cpu_s <= TARGET_S and last.peak_mb <= TARGET_MB and time <= growth
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
