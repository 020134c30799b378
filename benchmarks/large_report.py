"""Write the report of a store of a million made-up measurements, and weigh it.

python -m benchmarks.large_report [--store DIR] [--series 1000] [--runs 1000]

A --store that exists is used as it is. Exits 1 if the report takes 10 MB or more.
"""

import sys
from pathlib import Path

from benchmarks.large_store import large_store, timed

TARGET_MB = 10


def main():
    with large_store(__doc__) as (store, scratch):
        out = scratch / "report.html"
        program = Path(sys.executable).with_name("trtfleet")
        status, seconds, _, peak = timed([program, "report", "--store", store, "--out", out])
        if status:
            sys.exit(f"report ended with status {status}")
        size = out.stat().st_size / 1e6
        print(f"report: {size:.1f} MB, written in {seconds:.1f} s with {peak:.0f} MB of memory")
        sys.exit(int(size >= TARGET_MB))


if __name__ == "__main__":
    main()
