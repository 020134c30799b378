"""Write the report of a store of a million made-up measurements, and weigh it.

python -m benchmarks.large_report [--store DIR] [--series 1000] [--runs 1000]

A --store that exists is used as it is. Exits 1 if the report takes 10 MB or more.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.large_store import timed, write_store

TARGET_MB = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=1000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store, out = given.store or Path(scratch) / "store", Path(scratch) / "report.html"
        if not store.exists():
            with ProcessPoolExecutor(1) as pool:  # Its memory must not count as the report's.
                pool.submit(write_store, store, given.series, given.runs).result()
        program = Path(sys.executable).with_name("trtfleet")
        status, seconds, peak = timed([program, "report", "--store", store, "--out", out])
        if status:
            sys.exit(f"report ended with status {status}")
        size = out.stat().st_size / 1e6
        print(f"report: {size:.1f} MB, written in {seconds:.1f} s with {peak:.0f} MB of memory")
        sys.exit(int(size >= TARGET_MB))


if __name__ == "__main__":
    main()
