"""For an environment whose seed does not decide an episode: finds out what its earlier episodes leave behind."""

from typing import Any

import numpy as np

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.probes.short_episodes import ProbeEpisode, ShortEpisodes
from rollcast.standalone.variables import kept_numbers, number_holders


class HistoryProbe:
    """Tells a list of tasks or a counter, which must be played in order, from state that leaks."""

    def __init__(
        self, batch: SingleEnvBatch, episodes: ShortEpisodes, seeds: list[int], count: int, is_user_defined: bool
    ) -> None:
        """A series has `count` episodes."""
        self._batch, self._episodes, self._seeds = batch, episodes, seeds
        self._count, self._is_user_defined = count, is_user_defined

    def _starts(self) -> list[ProbeEpisode]:
        """Where a new copy starts, time after time, from one seed."""
        steps, self._episodes.steps = self._episodes.steps, 0
        starts = self._episodes.series_in_a_new_copy(self._seeds[:1] * self._count * 2)
        self._episodes.steps = steps
        return starts

    def start_moves(self) -> bool:
        """Whether resets with one seed start in clearly different places."""
        starts = self._starts()
        return any(self._episodes.clearly_differ(start, starts[0]) for start in starts if start.fingerprints)

    def starts_follow_a_list(self) -> bool:
        """For an environment whose steps do not repeat."""
        starts = self._starts()
        return (
            self.start_moves()
            and self._episodes.same(self._starts(), starts)
            and self._episodes.same(self._starts(), starts)
        )

    def repeats_from_the_first_variables(self) -> bool:
        """Whether new copies play alike once the globals and class attributes are as they were at first."""
        both = []
        for _ in range(2):
            self._episodes.close()
            self._batch.variables.restore()
            both.append(self._episodes.play_series(self._seeds[: self._count]))
        return self._episodes.same(*both)

    def follows_the_episode_count(self, first: ProbeEpisode) -> bool:
        """Whether an episode depends on how many came before it, whatever their seeds and their actions were."""
        counts = (2, 1)  # a list of two tasks is back at its start after two
        lengths = (1, self._episodes.steps)
        return any(self._depends_only_on_count(first, count, length) for count in counts for length in lengths)

    def _depends_only_on_count(self, first: ProbeEpisode, count: int, earlier_steps: int) -> bool:
        episodes, steps, later = self._episodes, self._episodes.steps, list[ProbeEpisode]()
        for actions, earlier in enumerate((self._seeds[1:3], self._seeds[3:5])):
            episodes.steps = earlier_steps
            episodes.choose_actions(actions)
            self._episodes.series_in_a_new_copy(earlier[:count])
            episodes.steps = steps
            episodes.choose_actions(0)
            later.append(episodes.play(self._seeds[0]))
            # Box2D solves its contacts in an order that depends on the count, but that is no other task.
            if not (episodes.clearly_differ if self._is_user_defined else _rewards_are_far_apart)(later[0], first):
                return False
        return episodes.same(later[:1], later[1:])

    def has_a_counter(self, first: ProbeEpisode) -> bool:
        """Whether all that survives a reset is whole numbers that go up by one now and then, as wins and levels do."""
        episodes, seeds, history = self._episodes, self._seeds[: self._count], list[dict[str, Any]]()
        episodes.close()
        for seed in [*seeds, *seeds]:
            history.append(kept_numbers(self._batch.env(0)))
            episodes.play(seed)
        env = self._batch.env(0)
        history.append(kept_numbers(env))
        counts: dict[str, list[Any]] = {path: [each.get(path) for each in history] for path in history[0]}
        counters = [
            path
            for path, values in counts.items()
            if all(isinstance(value, int | np.integer) for value in values)
            and 1 in (rises := set(np.diff(values)))
            and rises <= {0, 1}
        ]
        if not counters or episodes.same([episodes.play(seeds[0])], [first]):
            return False
        for path in counters:
            holder, _, name = path.rpartition("/")
            if isinstance(getattr(number_holders(env)[holder], name), int | np.integer):
                setattr(number_holders(env)[holder], name, history[0][path])
        return episodes.same([episodes.play(seeds[0])], [first])


def _rewards_are_far_apart(one: ProbeEpisode, other: ProbeEpisode) -> bool:
    if len(one.rewards) != len(other.rewards):
        return True
    return not np.allclose(one.rewards, other.rewards, rtol=0, atol=0.1 * np.abs(one.rewards).max(initial=0))
