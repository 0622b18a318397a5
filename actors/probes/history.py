"""For an environment whose seed does not decide an episode: finds out what its earlier episodes leave behind."""

from typing import Any

import numpy as np

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.playback import Playback
from rollcast.actors.probes.short_episodes import ShortEpisodes
from rollcast.standalone.variables import own_attributes, own_copy


class HistoryProbe:
    """Tells a list of tasks or a counter, which must be played in order, from state that leaks."""

    def __init__(
        self, batch: SingleEnvBatch, episodes: ShortEpisodes, seeds: list[int], count: int, is_user_defined: bool
    ) -> None:
        """A series has `count` episodes."""
        self._batch, self._episodes, self._seeds = batch, episodes, seeds
        self._count, self._is_user_defined = count, is_user_defined

    def _starts(self) -> list[Playback]:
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

    def follows_the_episode_count(self, first: Playback) -> bool:
        """Whether an episode depends on how many came before it, whatever their seeds and their actions were."""
        counts = (2, 1)  # a list of two tasks is back at its start after two
        lengths = (1, self._episodes.steps)
        return any(self._depends_only_on_count(first, count, length) for count in counts for length in lengths)

    def _depends_only_on_count(self, first: Playback, count: int, earlier_steps: int) -> bool:
        episodes, steps, later = self._episodes, self._episodes.steps, list[Playback]()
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

    def has_a_counter(self, first: Playback) -> bool:
        """Whether all that survives a reset is counts, such as of wins, of visits, or of tasks that were solved."""
        episodes, seeds, tallies = self._episodes, self._seeds[: self._count], list[dict[str, int | None]]()
        episodes.close()
        env = self._batch.env(0)
        at_first = {path: own_copy(getattr(holder, name)) for holder, name, path in own_attributes(env)}
        for seed in [*seeds, *seeds]:
            tallies.append({path: _tally(getattr(holder, name)) for holder, name, path in own_attributes(env)})
            episodes.play(seed)
        counters = [path for path, value in at_first.items() if _counts_up([each.get(path) for each in tallies], value)]
        if not counters or episodes.same([episodes.play(seeds[0])], [first]):
            return False
        for holder, name, path in own_attributes(env):
            if path in counters:
                object.__setattr__(holder, name, at_first[path])
        return episodes.same([episodes.play(seeds[0])], [first])


def _tally(value: Any) -> int | None:
    if isinstance(value, set):
        return len(value)
    counts = value.values() if isinstance(value, dict) else [value]
    return sum(counts) if all(isinstance(each, int | np.integer) for each in counts) else None


def _counts_up(tallies: list[Any], value: Any) -> bool:
    """A lone number that jumps is more likely a position."""
    rises = set() if None in tallies else set(np.diff(tallies))
    return bool(rises - {0}) and min(rises) >= 0 and (max(rises) == 1 or isinstance(value, dict | set))


def _rewards_are_far_apart(one: Playback, other: Playback) -> bool:
    if len(one.rewards) != len(other.rewards):
        return True
    return not np.allclose(one.rewards, other.rewards, rtol=0, atol=0.1 * np.abs(one.rewards).max(initial=0))
