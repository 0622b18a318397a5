"""Error rates, coverage and the cost of decisions, by simulation: `python verdicts.py [PART]...`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
import simulations as simulate


def false_winners():
    for count, rate in ((2, 0.5), (2, 0.03), (2, 0.97), (5, 0.5)):
        print(f"{count} equal policies at {rate:.0%}: a winner in {simulate.false_winners(count, rate):.1%}")
    print(f"2 equal mean returns, one with rare crashes: {simulate.false_winners_by_return():.1%}")
    print(f"An ordinary interval, looked at every 20 pairs: {simulate.false_winners_by_peeking():.1%}")


def shares(found):
    return ", ".join(f"{name} {'none' if share is None else format(share, '.1%')}" for name, share in found.items())


def summary():
    for count in (10, 100, 1000):
        print(f"Success rate, {count} episodes: at least {simulate.lowest_rate_coverage(count):.1%}")
        for shape in simulate.RETURNS:
            print(f"Returns, {shape}, {count} episodes: {shares(simulate.return_coverage(shape, count))}")


def coverage():
    for rate in (0.01, 0.1, 0.5, 0.9, 0.99):
        print(f"Rate {rate:.0%}: anytime-valid {simulate.anytime_coverage(rate):.1%}")
    for rates in ((0.01, 0.03), (0.6, 0.8), (0.97, 0.99), (0.02, 0.98)):
        fixed = " and ".join(f"{simulate.paired_coverage(rates, count):.1%}" for count in (10, 100))
        print(f"Pair {rates}: anytime-valid {simulate.anytime_paired_coverage(rates):.1%}; at 10 and 100 {fixed}")


def bootstrap():
    for seeds in (2, 3, 5, 10, 20):
        print(f"{seeds} seeds on 5 tasks: {shares(simulate.bootstrap_coverage(seeds))}")


def cost():
    print(
        "60% against 80%: {used:.1f} pairs used, {played:.1f} played, right in {right:.1%}".format(
            **simulate.sixty_against_eighty()
        )
    )
    found = simulate.twenty_checkpoints()
    print(
        "20 checkpoints: {played:,.0f} episodes played, right in {right:.1%}. That is {share:.2f} of playing all until "
        "the same decision, and {share_of_fixed:.2f} of {fixed:,} each, fixed beforehand".format(**found)
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("summary", "false_winners", "coverage", "bootstrap", "cost"):
        globals()[name]()
