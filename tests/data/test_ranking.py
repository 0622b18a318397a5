import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.data.ranking import Ranking, RankingFilter
from rollcast.data.records import ROW

SCORES = st.lists(st.sampled_from([-3.0, -1.0, 0.0, 2.5, float("nan")]), max_size=40)


def deliveries(scores, random):
    table = np.zeros(len(scores), ROW)
    table["episode"], table["score"], table["success"] = range(len(scores)), scores, np.arange(len(scores)) % 2
    return np.array_split(table[random.sample(range(len(scores)), len(scores))], random.randint(1, 6))


def expected(scores, kind, size):
    ranked = [n for n, score in enumerate(scores) if score == score and (kind != "failed" or n % 2 == 0)]
    return sorted(ranked, key=lambda n: (-scores[n] if kind == "best" else scores[n], n))[:size]


@given(SCORES, st.sampled_from(["best", "worst", "failed"]), st.integers(1, 5), st.randoms())
def test_any_order_of_arrival_gives_the_sorted_top(scores, kind, size, random):
    ranking = Ranking(kind, size)
    for table in deliveries(scores, random):
        ranking.offer(table)
    assert ranking.episodes == expected(scores, kind, size)


@given(SCORES, st.integers(1, 3), st.randoms())
def test_the_filter_keeps_the_top_of_every_prefix(scores, size, random):
    ranking_filter = RankingFilter(Ranking("best", size))
    passed = set().union(*map(ranking_filter.select, deliveries(scores, random)))
    for stop in range(len(scores) + 1):
        assert passed >= set(expected(scores[:stop], "best", size))
