"""Each finished episode's return, success, score and recorded values."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rollcast import usercode
from rollcast.actors.sums import Sums, read_slot
from rollcast.data.agents import RETURNS, agents_matching
from rollcast.data.arrays import Selector, lookup, plain_values
from rollcast.data.groups import FIRST_RULES, prompt_in
from rollcast.data.milestones import Milestones
from rollcast.data.records import UNKNOWN, Array, Fault, blank_table
from rollcast.data.success import SUCCESS_KEYS, SuccessRule
from rollcast.data.transitions import Transitions
from rollcast.envs.batch import EnvBatch
from rollcast.errors import explain
from rollcast.options.checks import is_label
from rollcast.options.settings import Settings
from rollcast.standalone.any_api import RAW_RETURN, TOTAL_COST
from rollcast.usercode import Portable, names_function


def success_kind(success: object) -> Literal["default", "key", "return", "function"]:
    """What --success names, as the user gave it or as a folder stores it."""
    if callable(success) or names_function(success) or is_label(success):
        return "function"
    return "default" if success is None else "key" if isinstance(success, str) else "return"


@dataclass(frozen=True)
class ScoringConfig:
    """The user's options for scoring, in a form that can be sent to actors."""

    selectors: tuple[Selector, ...] = ()
    rank_column: str = "return"
    rank_selector: Selector | None = None
    rank_function: str | Portable | None = None
    success_rule: SuccessRule = field(default_factory=SuccessRule)
    success_return: float | None = None
    success_function: str | Portable | None = None
    clip_function: str | Portable | None = None
    milestones: Sequence[str] = ()

    @classmethod
    def from_settings(cls, settings: Settings) -> "ScoringConfig":
        rank, success = settings.scoring.rank_by, settings.scoring.success
        rank_function = _function(rank, "--rank-by")
        success_function = _function(success, "--success")
        trigger = None if isinstance(settings.videos.clip_when, int) else settings.videos.clip_when
        by_key = isinstance(rank, str) and rank not in ("return", "length") and not rank_function
        keys = {"default": SUCCESS_KEYS, "key": (str(success),)}.get(success_kind(success), ())
        return cls(
            selectors=tuple(map(Selector.parse, settings.scoring.record)),
            rank_column="length" if rank == "length" else "return",
            rank_selector=Selector.parse(str(rank)) if by_key else None,
            rank_function=rank_function,
            success_rule=SuccessRule(keys, settings.scoring.success_when),
            success_return=success if isinstance(success, float) else None,
            success_function=success_function,
            clip_function=None if trigger is None else usercode.function(trigger, "--clip-when", "the step count"),
            milestones=settings.scoring.milestones,
        )

    @property
    def needs_whole_episodes(self) -> bool:
        return bool(self.rank_function or self.success_function)


def _function(choice: object, flag: str) -> str | Portable | None:
    return usercode.function(choice, flag, "an episode") if names_function(choice) or callable(choice) else None


class _Ending(NamedTuple):
    """What an episode's `info` said, kept until its row is made."""

    success: int
    success_flags: int
    milestones: int
    raw_return: float | None
    values: dict[str, Any]


class EpisodeScorer:
    """Works out each episode's results. It reads `info` at once, since an environment may reuse the dict."""

    def __init__(self, config: ScoringConfig, batch: EnvBatch) -> None:
        self._config, self._batch, agents = config, batch, batch.group.traits.agents
        self._team = agents_matching(batch.group.team or ["*"], agents, "--team") if agents else []
        selectors = [*config.selectors, *filter(None, [config.rank_selector])]
        self._at_start = [selector for selector in selectors if selector.at_start]
        self._at_end = [selector for selector in selectors if not (selector.at_start or selector.summed)]
        summed = [selector for selector in selectors if selector.summed]
        self._sums = Sums(summed, batch) if summed else None
        self._milestones = Milestones(config.milestones, self._team, batch.group.width) if config.milestones else None
        self._has_prompt = batch.group.takes_prompt_from_info
        self.reads_every_step = bool(self._at_start or summed or self._milestones or self._has_prompt)
        # Otherwise only the episodes whose `info` holds something are read.
        self.reads_every_episode = bool(selectors) or self.reads_every_step
        self._rule = replace(config.success_rule, counts_any_nonzero=batch.group.rules == FIRST_RULES)
        self.success_keys = self._rule.top_keys
        reads_info = any(not selector.observed for selector in selectors)
        milestone_keys = self._milestones.top_keys if self._milestones else ()
        batch.wanted_info_keys = None if reads_info else {*self.success_keys, *milestone_keys}
        self._starts: list[dict[str, Any]] = [{}] * batch.group.width
        self.success_flags: dict[int, int] = {}  # by slot, for the episodes in play that have had a signal
        self._ended: dict[int, _Ending] = {}

    def begin(self, slots: Collection[int]) -> None:
        if self._at_start or self._has_prompt:
            for slot in slots:
                self._starts[slot] = self._read(self._at_start, slot)
                if self._has_prompt:
                    self._starts[slot] |= prompt_in(self._batch.policy_infos[slot])
        if self._milestones:
            self._milestones.begin(slots)
        if self._sums:
            self._sums.begin(slots)

    def after_step(self, slots: Collection[int]) -> None:
        if self._sums:
            self._sums.add(slots)
        if self._milestones:
            self._milestones.add(self._batch.infos, slots)
        if self._batch.has_infos:
            self._rule.note_step(self.success_flags, self._batch.infos, slots, self._team)

    def step_successes(self, slots: Iterable[int]) -> Array:
        """For each slot of the batch, whether `info` says success after the latest step. Only `slots` are read."""
        said, infos = np.zeros(self._batch.group.width, bool), self._batch.infos
        for slot in slots:
            if slot in self.success_flags:
                said[slot] = self._rule.read(infos[slot], self._team)[0] == 1
        return said

    def drop(self, slot: int) -> None:
        self.success_flags.pop(slot, None)

    def forget(self, episodes: Iterable[int]) -> None:
        for episode in episodes:
            self._ended.pop(episode, None)

    def end(self, slots: Iterable[int], episodes: Sequence[int]) -> None:
        """These slots' episodes have ended. `episodes` has the number of each slot's."""
        batch = self._batch
        reads_all = self.reads_every_episode or self.success_flags or batch.reward_sums
        for slot in slots:
            if (info := batch.infos[slot]) or reads_all:
                self._end(slot, episodes[slot], info)

    def _end(self, slot: int, episode: int, info: Mapping[str, object]) -> None:
        values = self._starts[slot] | self._read(self._at_end, slot) if self.reads_every_episode else {}
        if self._sums:
            values |= {name: total for name, total in self._sums.of(slot).items() if math.isfinite(total)}
        if slot in self._batch.reward_sums:
            values |= {f"reward/{part}": total for part, total in enumerate(self._batch.reward_sums[slot].tolist())}
        if self._batch.group.traits.agents:
            values |= plain_values(info[RETURNS], RETURNS)
        if self._milestones:
            values |= self._milestones.values(slot)
        if TOTAL_COST in info:
            values["cost"] = info[TOTAL_COST]
        success, flags = self._rule.at_end(self.success_flags.pop(slot, 0), *self._rule.read(info, self._team))
        milestones = self._milestones.bits[slot] if self._milestones else 0
        self._ended[episode] = _Ending(success, flags, milestones, lookup(info, RAW_RETURN), values)

    def success_of(self, episode: int, total: float = math.nan) -> bool | None:
        """Of an episode that has just ended. `total` is its return, which counts where the run has one to reach."""
        success = self._table_of(episode, total, length=0)["success"][0]
        return None if success == UNKNOWN else bool(success)

    def _read(self, selectors: list[Selector], slot: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for selector in selectors:
            values |= read_slot(selector, self._batch, slot)
        return values

    def score(self, table: Array, rewards: Array) -> dict[int, dict[str, Any]]:
        """Fills in the table's returns, successes and scores, and gives each episode's recorded values."""
        # bincount adds in order, so a return has the same bits as in a plain loop.
        table["return"] = np.bincount(np.repeat(np.arange(len(table)), table["length"]), rewards)
        recorded = self._complete(table)
        if self._ended:
            self.forget(table["episode"].tolist())
        return recorded

    def preview(self, episode: int, total: float, length: int) -> Array | None:
        """The row of an episode that has just ended, as a table. None where a user's function has yet to score it."""
        return None if self._config.needs_whole_episodes else self._table_of(episode, total, length)

    def _table_of(self, episode: int, total: float, length: int) -> Array:
        table = blank_table(1)
        table["episode"], table["return"], table["length"] = episode, total, length
        self._complete(table)
        return table

    def _complete(self, table: Array) -> dict[int, dict[str, Any]]:
        config, recorded = self._config, {}
        returns, successes, flags, scores = (table[name] for name in ("return", "success", "success_flags", "score"))
        milestones = table["milestones"]
        for position, episode in enumerate(table["episode"].tolist() if self._ended else ()):
            if episode in self._ended:
                successes[position], flags[position], milestones[position], raw_return, values = self._ended[episode]
                if raw_return is not None:
                    returns[position] = raw_return
                if values:
                    recorded[episode] = values
                if config.rank_selector:
                    score = values.get(config.rank_selector.name)
                    scores[position] = score if isinstance(score, int | float) else math.nan
        if not config.rank_selector:
            scores[:] = table[config.rank_column]
        if config.success_return is not None:
            successes[:] = returns >= config.success_return
        return recorded

    def apply_functions(self, transitions: Transitions) -> list[Fault]:
        """Lets the user's functions decide success and score. An episode on which one raises is a fault."""
        table, faults = transitions.table, []
        succeeded, score = (
            code and usercode.resolve(code) for code in (self._config.success_function, self._config.rank_function)
        )
        for position, episode in enumerate(transitions.episodes() if self._config.needs_whole_episodes else ()):
            try:
                if callable(succeeded):
                    table["success"][position] = episode.success = self._rule.is_true(succeeded(episode))
                if callable(score):
                    value = float(score(episode))
                    table["score"][position] = value if math.isfinite(value) else math.nan
            except Exception as error:
                faults.append(Fault(episode.number, int(table["index"][position]), explain(error), episode.length))
        return faults
