"""Simulated outcomes with known truths, put through Rollcast's own statistics. For tests and benchmarks/verdicts.py."""

import math
from collections import defaultdict

import numpy as np
from scipy import stats

from rollcast.stats import intervals
from rollcast.stats.intervals import SeedScores, describe, rate_interval
from rollcast.stats.stopping import Betting, block_ends, choose_best

TRIALS, ROUNDS = 2000, 1000
RETURNS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "exponential": lambda rng, size: rng.exponential(size=size),
    "two peaks": lambda rng, size: rng.normal(size=size) + 10 * (rng.random(size) < 0.7),
    "crashing in 2%": lambda rng, size: rng.normal(size=size) - 50 * (rng.random(size) < 0.02),
}


def generators(trials=TRIALS):
    return map(np.random.default_rng, range(trials))


def successes(rng, rates, rounds):
    """As (policies, rounds, 1). Any two policies have a latent correlation of 0.5, from the episode's difficulty."""
    latent = (rng.normal(size=rounds) + rng.normal(size=(len(rates), rounds))) / math.sqrt(2)
    return (latent < stats.norm.ppf(rates)[:, None]).astype(float)[..., None]


def false_winners(count, rate, trials=TRIALS):
    found = (choose_best(successes(rng, [rate] * count, ROUNDS), Betting(), ROUNDS) for rng in generators(trials))
    return np.mean([bool(each.defeats) for each in found])  # even one policy that is dropped counts


def false_winners_by_return(trials=TRIALS):
    """Two policies with the mean return 98: one is steady, and one gets 100 or crashes."""
    pairs = (np.stack([np.full(ROUNDS, 98.0), 100.0 * (rng.random(ROUNDS) < 0.98)]) for rng in generators(trials))
    found = (choose_best(pair[..., None], Betting(0, 100), ROUNDS) for pair in pairs)
    return np.mean([each.outcome == "winner" for each in found])


def false_winners_by_peeking():
    def peek(a, b):
        counts = np.arange(20, ROUNDS + 1, 20)
        means, squares = ((b - a).cumsum()[counts - 1] / counts, ((b - a) ** 2).cumsum()[counts - 1] / counts)
        return (abs(means) > stats.t.ppf(0.975, counts - 1) * np.sqrt((squares - means**2) / (counts - 1))).any()

    return np.mean([peek(*successes(rng, [0.5, 0.5], ROUNDS)) for rng in generators()])


def always_covers(method, values, truth):
    """Whether the truth is in the interval after every round, and so wherever a run may stop."""
    return all((method.log_evidence(values, truth, sign) < math.log(40)).all() for sign in (1, -1))


def anytime_coverage(rate):
    return np.mean([always_covers(Betting(), successes(rng, [rate], ROUNDS)[0], rate) for rng in generators()])


def anytime_paired_coverage(rates):
    differences = (np.diff(successes(rng, rates, ROUNDS), axis=0)[0] for rng in generators())
    return np.mean([always_covers(Betting(-1, 1), each, rates[1] - rates[0]) for each in differences])


def return_coverage(shape, count, trials=TRIALS):
    """For each estimate of a summary: the share of its intervals that hold the truth."""
    many, covered = RETURNS[shape](np.random.default_rng(0), 4 * 10**6), defaultdict(list)
    truths = {"mean": many.mean(), "median": np.median(many), "iqm": stats.trim_mean(many, 0.25), "std": many.std()}
    for rng in generators(trials):
        for name, interval in describe(RETURNS[shape](rng, count))["intervals"].items():
            covered[name] += [interval[0] <= truths[name] <= interval[1]] if interval else []
    return {name: np.mean(covered[name]) if covered[name] else None for name in truths}


def lowest_rate_coverage(count):
    """Worked out exactly, over a fine grid of true rates."""
    rates, successes = np.linspace(0.0005, 0.9995, 1999)[:, None], np.arange(count + 1)
    low, high = np.array([rate_interval(each, count) for each in successes]).T
    return (stats.binom.pmf(successes, count, rates) * ((low <= rates) & (rates <= high))).sum(axis=1).min()


def paired_coverage(rates, count):
    pairs = (successes(rng, rates, count) for rng in generators())
    found = (intervals.paired(int((b > a).sum()), int((a > b).sum()), count) for a, b in pairs)
    return np.mean([each.low <= rates[1] - rates[0] <= each.high for each in found])


def bootstrap_coverage(seeds, trials=TRIALS):
    """Five tasks, whose seeds' scores have Beta distributions, from mostly failing to mostly solved."""
    shapes, covered = [(1, 4), (2, 3), (2, 2), (3, 2), (4, 1)], defaultdict(list)
    many = np.concatenate([np.random.default_rng(0).beta(*shape, 10**6) for shape in shapes])
    truths = {"iqm": stats.trim_mean(many, 0.25), "mean": many.mean(), "optimality_gap": 1 - many.mean()}
    truths |= {"median": 0.5, "profile": (many > 0.5).mean(), "improvement": 0.5}
    for rng in generators(trials):
        sample, rival = (SeedScores([rng.beta(*shape, seeds) for shape in shapes], range(5), rng) for _ in range(2))
        found = {name: getattr(sample, name)() for name in ("iqm", "mean", "median", "optimality_gap")}
        found |= {
            "profile": sample.profile(np.array([0.5]))[0],
            "improvement": sample.probability_of_improvement(rival),
        }
        for name, estimate in found.items():
            if interval := estimate["interval"]:
                covered[name].append(interval[0] <= truths[name] <= interval[1])
    return {name: np.mean(each) for name, each in covered.items()}


def played(rounds, most):
    """A run plays on to the end of the block."""
    return next(end for end in block_ends(1, most) if end >= rounds)


def sixty_against_eighty():
    found = [choose_best(successes(rng, [0.6, 0.8], ROUNDS), Betting(), ROUNDS) for rng in generators()]
    return {
        "used": np.mean([each.rounds for each in found]),
        "played": np.mean([played(each.rounds, ROUNDS) for each in found]),
        "right": np.mean([list(each.defeats) == [0] for each in found]),
    }


def twenty_checkpoints(trials=TRIALS):
    rates, most = [0.8, 0.7, *np.linspace(0.2, 0.6, 18)], 4000
    found = [choose_best(successes(rng, rates, most), Betting(), most) for rng in generators(trials)]
    totals = [
        played(each.rounds, most) + sum(played(defeat.rounds, most) for defeat in each.defeats.values())
        for each in found
    ]
    # The pairs with which McNemar's test, at the same level for each comparison, finds the best in 95% of runs.
    first, second = successes(np.random.default_rng(0), rates[:2], 10**6)
    changed, level = (first != second).mean(), stats.norm.isf(0.05 / (20 * 19))
    fixed = math.ceil((level * math.sqrt(changed) + stats.norm.isf(0.05) * math.sqrt(changed - 0.01)) ** 2 / 0.01)
    return {
        "played": np.mean(totals),
        "right": np.mean([each.outcome == "winner" and 0 not in each.defeats for each in found]),
        "share": np.mean(totals) / (20 * np.mean([each.rounds for each in found])),
        "fixed": fixed,
        "share_of_fixed": np.mean(totals) / (20 * fixed),
    }
