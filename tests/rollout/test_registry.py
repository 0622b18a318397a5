from rollcast.data.records import Span
from rollcast.rollout.registry import EpisodeNumbers


def test_a_group_that_gains_episodes_gets_them_after_all_others():
    numbers = EpisodeNumbers([], has_plain_group=False)
    stored = numbers.allot({0: 3, 1: 2}, next_number=0)
    assert stored == [Span(0, 0, 0, 3), Span(1, 3, 0, 2)]
    resumed = EpisodeNumbers(stored, has_plain_group=False)
    assert resumed.allot({0: 4}, next_number=2) == [Span(0, 5, 3, 1)]
    assert resumed.of_whole_run() == [Span(0, 0, 0, 3), Span(0, 5, 3, 1)]


def test_the_plain_group_goes_on_after_a_generation_with_its_next_index():
    numbers = EpisodeNumbers([], has_plain_group=True)
    assert numbers.allot({1: 4}, next_number=10) == [Span(0, 0, 0, 10), Span(1, 10, 0, 4)]
    assert [(span.episode, span.index) for span in numbers.of_whole_run()] == [(0, 0), (14, 10)]
    series = numbers.series(slots=8, batch_width=4, next_number=15)
    assert (series.indices.tolist(), series.episodes[0], series.stride) == (list(range(12, 20)), 16, 8)
