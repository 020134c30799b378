"""How often the gate fails an unchanged night, and how soon it catches a slowdown or a drift.

python -m benchmarks.check_simulation [--nights 365] [--seed 0] [--retrained-every 30]

The product's own code judges night after night, from the second on, and nothing is ever accepted.
There are 500 unchanged series. Beside them, 20 drift by 0.03% a night, and four of another 40 are
5% slower for one night: two on their cached engine, and two with a retrained model.

Any model may be retrained on any night. Builds differ by 1%, unless one reuses the timings of
another, as a retrained model's does by default. The noise of one engine is 1% too. A quarter of its
variance is a Gaussian day effect, which rechecks share with the first measurement; the rest is
Student's t with 3 degrees of freedom. Exits 1 if a target is missed.
"""

import argparse
import itertools
import sys

import numpy as np
from scipy.special import stdtrit

from harness.run.recheck import still_in_doubt, suspects_among
from results.check import rules
from results.check.findings import RECHECKS, ROUNDS, Verdict
from results.check.history import History, kernels_of
from results.check.lineage import Track
from results.check.nightly import judge_night
from results.check.old_runs import earliest, sampled
from results.statistics import NEW_TIMINGS, OLD_TIMINGS, Allowance

UNCHANGED, DRIFTING, PROBED = 500, 20, 40
SERIES = UNCHANGED + DRIFTING + PROBED
SLOWDOWN, DRIFT, BUILD = 1.05, 0.0003, 0.01
DAY, OWN = 0.005, 0.005  # Student's t has a variance of 3, so these add up to 1%.
PASSES = 3
MOST_FALSE_ALARMS, LEAST_CAUGHT = 0.05, 0.95
BLANK = dict.fromkeys(rules.JUDGED_COLUMNS) | {
    "run_id": "tonight",
    "status": "ok",
    "kind": "gpu",
    "backend": "tensorrt",
    "passes": PASSES,
}


class Fleet:
    """The series' cached engines, and their nights as the store would remember them."""

    def __init__(self, nights, seed, timing_cache):
        self.timing_cache, self.timings = timing_cache, np.full((SERIES, nights + 1), None)
        self.random, self.numbers = np.random.default_rng(seed), itertools.count(1)
        self.level = self.random.uniform(-1, 4, SERIES)
        self.engine, self.luck = np.zeros(SERIES, int), np.zeros(SERIES)
        self.past, self.engines = np.full((SERIES, nights), np.nan), np.zeros((SERIES, nights), int)
        self.build(range(SERIES), anew=True)
        if timing_cache:
            self.timings[:], self.timings[:, 0] = OLD_TIMINGS[0], NEW_TIMINGS

    def build(self, series, anew=False):
        """A build that starts from a timing cache keeps the luck of the last that did not."""
        for one in series:
            self.engine[one] = next(self.numbers)
            if anew or not self.timing_cache:
                self.luck[one] = self.random.normal(0, BUILD)

    def measure(self, series, truth):
        """Return rows whose intervals are as wide as three passes would make them."""
        random, count = self.random, len(series)
        spread = OWN * np.sqrt(3 / random.chisquare(3, count))
        medians = np.exp((truth + self.luck)[series] + spread * random.normal(size=count))
        errors = spread * np.sqrt(random.chisquare(PASSES - 1, count) / (PASSES - 1))
        highs = medians * np.exp(stdtrit(PASSES - 1, 0.975) * errors)
        return [
            BLANK
            | {"series_id": one, "measurement_id": one, "engine_hash": self.engine[one]}
            | {"median_ms": median, "median_high_ms": high}
            for one, median, high in zip(series, medians.tolist(), highs.tolist(), strict=True)
        ]

    def timings_on(self, nights):
        """Timings that began on a night that is not read are new on the next one that is."""
        begun = np.cumsum(self.timings == NEW_TIMINGS, axis=1)[:, nights]
        return np.where(np.diff(begun, prepend=0) > 0, NEW_TIMINGS, self.timings[:, nights])

    def history(self, night):
        nights = range(night)
        read = sorted({*earliest(nights), *sampled(nights), *nights[-rules.HISTORY_NIGHTS :]})
        past, engines = self.past[:, read], self.engines[:, read]
        unknown, never = np.full(past.shape, np.nan), np.zeros(past.shape, bool)
        engine = np.where(engines == self.engine[:, None], 0, engines)
        return History(
            runs=[str(run) for run in read],
            values={metric.column: unknown for metric in rules.METRICS} | {"median_ms": past},
            held={condition.column: never for condition in rules.CONDITIONS},
            engine=engine,
            kernels=kernels_of(engine, self.timings_on([*read, night])),
            backend=never.astype(int),
            backends=["tensorrt"],
            measured=~never,
            shared=never,
            shared_speed=unknown,
            outdated=(engines != self.engine[:, None]),
            source=never.astype(int),
            tracks=[Track({"series_id": ""}, np.zeros(0, int), [], [], [])],
            borrowed=never,
            other_terms=never,
            since_accepted=~never,
            times=np.array([*read, night]),
        )

    def run(self, night, truth, threshold):
        """Return the findings of plain `check`, and those after the rechecks of `run --check`."""
        rows, rechecks, rebuilt = self.measure(range(SERIES), truth), {}, set()
        self.past[:, night] = [row["median_ms"] for row in rows]
        self.engines[:, night] = self.engine
        if not night:
            return [], []
        past = self.history(night)

        def judge():
            return judge_night(rows, past, past.measured, None, rechecks, threshold, Allowance())

        plain = findings = judge()
        for number in range(ROUNDS):
            if not (suspects := suspects_among(still_in_doubt(findings, number))):
                break
            for one, (_, anew) in suspects.items():
                cached = self.engine[one], self.luck[one]
                for _ in range(RECHECKS):
                    self.build([one] if anew else [], anew)
                    rechecks.setdefault(one, []).extend(self.measure([one], truth))
                self.engine[one] = cached[0]
                if not self.timing_cache:  # Or else the rebuilds overwrite the timings.
                    self.luck[one] = cached[1]
                rebuilt |= {one} if anew else set()
            findings = judge()
        for one in rechecks:
            repeats = rules.rechecks_of(rows[one], rechecks, rules.LATENCY)
            self.past[one, night] = np.median([repeat["median_ms"] for repeat in repeats])
            if rules.are_rebuilds(rows[one], repeats):
                self.engines[one, night] = next(self.numbers)
                self.timings[one, night : night + 2] = NEW_TIMINGS  # Tomorrow's are of one build.
        self.build(rebuilt)  # A rebuild takes the doubted engine out of the cache.
        return plain, findings


def simulate(given):
    """Print the figures, and return whether they meet their targets."""
    fleet = Fleet(given.nights, given.seed, given.timing_cache)
    drifting = np.arange(UNCHANGED, UNCHANGED + DRIFTING)
    random, alarms, rechecked, caught, seen_at = fleet.random, [], [], [], {}
    for night in range(given.nights):
        truth = fleet.level + random.normal(0, DAY, 1 if given.shared_day else SERIES)
        probes = UNCHANGED + DRIFTING + (4 * night + np.arange(4)) % PROBED
        probes = probes if night >= rules.FIRST_NIGHTS else probes[:0]
        truth[probes] += np.log(SLOWDOWN)
        truth[drifting] += [0 if one in seen_at else DRIFT * night for one in drifting]
        retrained = random.random(SERIES) < 1 / given.retrained_every
        retrained[probes] = np.arange(len(probes)) >= 2
        fleet.build(np.flatnonzero(retrained))
        plain, final = fleet.run(night, truth, given.threshold)
        fleet.past[probes, night] = np.nan
        if not night:
            continue
        sides = ((plain, False), (final, True))
        alarms.append([bool(rules.outcome_of(f[:UNCHANGED], s).exit_status) for f, s in sides])
        rechecked.append(sum(finding.rechecks > 0 for finding in final[:UNCHANGED]))
        caught += [[final[one].verdict for one in probes]] if len(probes) else []
        seen_at = {one: DRIFT * night for one in drifting if final[one].is_suspect} | seen_at

    plain_rate, rate = np.mean(alarms, axis=0)
    print(f"Of {len(alarms)} nights of {UNCHANGED} unchanged series, these exit non-zero:")
    print(f"  run --check {rate:.1%}, rechecking {np.mean(rechecked):.1f} series a night")
    print(f"  check {plain_rate:.1%}")
    verdicts = np.array(caught)
    failing = np.isin(verdicts, [Verdict.REGRESSION, Verdict.UNCLEAR])
    print("Of the 5% slowdowns, these fail `run --check` on their first night:")
    for name, part in (("on a cached engine", np.s_[:, :2]), ("with a new model", np.s_[:, 2:])):
        share, named = failing[part].mean(), (verdicts[part] == Verdict.REGRESSION).mean()
        print(f"  {name}, {share:.1%} of {failing[part].size} ({named:.1%} as a regression)")
    sizes = np.expm1([seen_at.get(one, np.inf) for one in drifting])
    early, median = (sizes < SLOWDOWN - 1).sum(), np.median(sizes)
    print(f"Of {DRIFTING} drifts, {early} fail before they reach 5%, half of them by {median:.1%}")
    least = min(failing[:, :2].mean(), failing[:, 2:].mean(), early / DRIFTING)
    return max(plain_rate, rate) <= MOST_FALSE_ALARMS and least >= LEAST_CAUGHT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threshold", type=float, default=rules.DEFAULT_THRESHOLD)
    parser.add_argument("--retrained-every", type=float, default=30, help="nights, on average")
    parser.add_argument("--shared-day", action="store_true", help="one day effect for all series")
    parser.add_argument(
        "--timing-cache",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="a retrained model keeps its kernels",
    )
    return int(not simulate(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
