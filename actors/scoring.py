"""Each finished episode's return, success, score and recorded values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollcast import usercode
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.core.errors import explain
from rollcast.core.paths import Selector, lookup, plain_values
from rollcast.core.records import UNKNOWN, Array, Fault
from rollcast.core.settings import Settings
from rollcast.core.transitions import Transitions
from rollcast.envs.raw_score import RAW_RETURN
from rollcast.usercode import Portable

SUCCESS_KEYS = ("is_success", "success")


@dataclass(frozen=True)
class ScoringConfig:
    """The user's choices, in a form that can be sent to actors."""

    selectors: tuple[Selector, ...] = ()
    rank_column: str = "return"
    rank_selector: Selector | None = None
    rank_function: str | Portable | None = None
    success_keys: tuple[str, ...] = SUCCESS_KEYS
    success_return: float | None = None
    success_function: str | Portable | None = None
    success_at_any_step: bool = False
    clip_function: str | Portable | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "ScoringConfig":
        rank, success = settings.scoring.rank_by, settings.scoring.success
        rank_function, success_function = _function(rank, "--rank-by"), _function(success, "--success")
        trigger = None if isinstance(settings.videos.clip_when, int) else settings.videos.clip_when
        by_key = isinstance(rank, str) and rank not in ("return", "length") and not rank_function
        keys = (success,) if isinstance(success, str) and not success_function else ()
        return cls(
            selectors=tuple(map(Selector.parse, settings.scoring.record)),
            rank_column="length" if rank == "length" else "return",
            rank_selector=Selector.parse(str(rank)) if by_key else None,
            rank_function=rank_function,
            success_keys=SUCCESS_KEYS if success is None else keys,
            success_return=success if isinstance(success, float) else None,
            success_function=success_function,
            success_at_any_step=settings.scoring.success_when == "any",
            clip_function=None if trigger is None else usercode.function(trigger, "--clip-when", "the step count"),
        )

    @property
    def need_episodes(self) -> bool:
        return bool(self.rank_function or self.success_function)


def _function(choice: Any, flag: str) -> str | Portable | None:
    named = isinstance(choice, str) and not choice.startswith(("start:", "obs:")) and usercode.is_reference(choice)
    return usercode.function(choice, flag, "an episode") if named or callable(choice) else None


class _Notes(NamedTuple):
    success: int
    raw_return: float | None
    values: dict[str, Any]


class EpisodeScorer:
    """Reads `info` while it is current, since an environment may reuse the dict."""

    def __init__(self, rules: ScoringConfig, slots: SingleEnvBatch) -> None:
        self._rules, self._slots = rules, slots
        selectors = [*rules.selectors, *filter(None, [rules.rank_selector])]
        self._at_start = [selector for selector in selectors if selector.at_start]
        self._at_end = [selector for selector in selectors if not selector.at_start]
        self.attentive = bool(selectors) or rules.success_at_any_step  # or only a last `info` matters
        slots.info_keys = None if selectors else {key.strip("/").split("/")[0] for key in rules.success_keys}
        self._starts: list[dict[str, Any]] = [{}] * slots.group.width
        self._reached = [UNKNOWN] * slots.group.width
        self._notes: dict[int, _Notes] = {}

    def begin(self, row: int) -> None:
        self._starts[row], self._reached[row] = self._read(self._at_start, row), UNKNOWN

    def watch(self, rows: Iterable[int]) -> None:
        for row in rows if self._rules.success_at_any_step else ():
            self._reached[row] = max(self._reached[row], self._success(self._slots.infos[row]))

    def end(self, row: int, episode: int) -> None:
        info = self._slots.infos[row]
        values = self._starts[row] | self._read(self._at_end, row) if self.attentive else {}
        self._notes[episode] = _Notes(max(self._reached[row], self._success(info)), lookup(info, RAW_RETURN), values)

    def _read(self, selectors: list[Selector], row: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for selector in selectors:
            slots = self._slots
            seen = slots.observation_layout.split(slots.observations[row : row + 1])[0] if selector.observed else None
            values |= selector.read(slots.infos[row], seen)
        return values

    def _success(self, info: Any) -> int:
        for key in self._rules.success_keys:
            if (found := lookup(info, key)) is not None:
                values = [value for _, value in plain_values(found, "") if not isinstance(value, str)]
                return int(all(values)) if values else UNKNOWN
        return UNKNOWN

    def conclude(self, table: Array, rewards: Array) -> dict[int, dict[str, Any]]:
        """Fill in the table's verdicts, and give each episode's recorded values."""
        rules, recorded = self._rules, {}
        # bincount adds in order, so a return has the same bits as in a plain loop.
        table["return"] = np.bincount(np.repeat(np.arange(len(table)), table["length"]), rewards)
        returns, successes, scores = table["return"], table["success"], table["score"]
        for position, episode in enumerate(table["episode"].tolist() if self._notes else ()):
            if notes := self._notes.pop(episode, None):
                successes[position] = notes.success
                if notes.raw_return is not None:
                    returns[position] = notes.raw_return
                if notes.values:
                    recorded[episode] = notes.values
                if rules.rank_selector:
                    score = notes.values.get(rules.rank_selector.name)
                    scores[position] = score if isinstance(score, int | float) else math.nan
        if not rules.rank_selector:
            scores[:] = table[rules.rank_column]
        if rules.success_return is not None:
            successes[:] = returns >= rules.success_return
        return recorded

    def apply_functions(self, transitions: Transitions) -> list[Fault]:
        """Let the user's functions decide success and score. An episode on which one raises is a fault."""
        table, faults = transitions.table, []
        succeeded, score = (
            code and usercode.resolve(code) for code in (self._rules.success_function, self._rules.rank_function)
        )
        for position, episode in enumerate(transitions.episodes()):
            try:
                if callable(succeeded):
                    table["success"][position] = episode.success = bool(succeeded(episode))
                if callable(score):
                    value = float(score(episode))
                    table["score"][position] = value if math.isfinite(value) else math.nan
            except Exception as error:
                faults.append(Fault(episode.number, explain(error), episode.length))
        return faults
