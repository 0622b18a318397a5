"""Running totals, for the progress display and the summary."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from rollcast.actors.messages import SampleReport
from rollcast.core.records import Rows
from rollcast.recording.ledger import Totals

DOMINANT, WORTH_A_HINT = 0.45, 5  # a share of the workers' time, and its seconds in all
MOST_PATHS = 10_000
HINTS = {
    "environment": None,
    "reset": "Resets dominate. If seeding is their cost, as in Atari, --seeding worker saves it, but will not repeat.",
    "policy": "The policy takes most of the time. Try a batched policy class, or a larger --envs-per-worker.",
    "cameras": "The images of --observe take most of the time. Longer chunks of actions need fewer of them.",
    "rendering": "Rendering takes most of the time. Ask for fewer videos, or none with --best 0.",
    "consumer": "The workers mostly wait for the consumer, so more of them will not help.",
}
BUILDS_HINT = "Building environments takes most of the time. Where they are reused, a smaller --envs-per-worker helps."
SERVER_HINT = "The workers mostly wait for the policy server. Add replicas, or more slots if the server batches."
SERVER_CHUNK_HINT = " For a vla-eval server, give its chunk_size as --policy-arg server_chunk=N."
ENDLESS_HINT = "The environment has no step limit, and an episode may never end. Set one with --max-steps."


@dataclass
class RunStats:
    """The whole run's totals, and what it is busy with. Times are those of `time.monotonic`."""

    episodes: int = 0
    errors: int = 0
    steps: int = 0
    estimates: dict[str, Any] = field(default_factory=dict)  # the summary so far, as the page last showed it
    dropped: int = 0
    recorded: set[str] = field(default_factory=set)  # the paths that have had a value
    has_success: bool = False
    wanted_episodes: int | None = None
    wanted_steps: int | None = None
    videos: int = 0
    wanted_videos: int = 0
    checked: int = 0  # environments that the probe is done with
    wanted_checks: int = 0
    builds: int = 0  # of environments that play
    build_seconds: float = 0.0
    built: float = -math.inf  # when slow builds were last reported
    longest: int = 0  # the steps of the longest recorded episode
    seems_endless: bool = False
    is_served: bool = False  # whether the policy is behind an address
    # Of this process alone, where the above include a resumed run's past:
    new_episodes: int = 0
    new_steps: int = 0
    began: float | None = None  # the first step
    last: float | None = None  # the last recorded episode
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # By worker:
    worker_episodes: Counter[int] = field(default_factory=Counter)
    worker_steps: Counter[int] = field(default_factory=Counter)  # recorded or not
    last_stepped: dict[int, float] = field(default_factory=dict)

    def set_totals(self, totals: Totals) -> None:
        self.episodes, self.errors, self.steps = totals

    def add_report(self, worker: int, report: SampleReport) -> None:
        if report.steps:
            self.worker_steps[worker] += report.steps
            self.last_stepped[worker] = time.monotonic()
        if self.began is None:
            self.began = time.monotonic() - report.elapsed
        self.builds += report.builds
        self.build_seconds += report.build_seconds
        if report.build_seconds > report.elapsed / 2:
            self.built = time.monotonic()
        for activity, seconds in report.seconds.items():
            self.seconds[activity] += seconds

    def add_rows(self, rows: Rows) -> None:
        steps = int(rows.table["length"].sum())
        self.episodes += len(rows)
        self.new_episodes += len(rows)
        self.worker_episodes[rows.worker] += len(rows)
        self.steps += steps
        self.new_steps += steps
        self.longest = max(self.longest, int(rows.table["length"].max(initial=0)))
        if len(self.recorded) < MOST_PATHS:
            self.recorded.update(*rows.info.values())
        self.has_success |= bool((rows.table["success"] >= 0).any())
        self.last = time.monotonic()

    def add_dropped(self, count: int) -> None:
        self.dropped += count

    def running_estimates(self) -> dict[str, Any]:
        """A mean of all that has ended would favour short episodes, so these are the page's."""
        known = {name: self.estimates.get(name) for name in ("mean_episodes", "success_rate")}
        return known | {"mean_return": self.estimates.get("return", {}).get("mean")}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began if self.began else 0.0

    @property
    def playing_seconds(self) -> float:
        """From the first step to the latest that was reported."""
        return max(self.last_stepped.values(), default=self.began) - self.began if self.began else 0.0

    def facts(self) -> dict[str, Any]:
        seconds = self.last - self.began if self.last and self.began else 0.0
        total = sum(self.seconds.values()) or 1.0
        shares = {activity: self.seconds.get(activity, 0.0) / total for activity in HINTS}
        activity = max((name for name in HINTS if HINTS[name]), key=lambda name: shares[name])
        hint = HINTS[activity] if shares[activity] > DOMINANT and total > WORTH_A_HINT else None
        if activity == "reset" and hint and self.build_seconds > self.seconds["reset"] / 2:
            hint = BUILDS_HINT
        elif activity == "policy" and hint and self.is_served:
            hint = SERVER_HINT
        elif activity == "cameras" and hint and self.is_served:
            hint += SERVER_CHUNK_HINT
        return {
            "steps_per_second": self.new_steps / seconds if seconds else 0.0,
            "seconds": seconds,
            "dropped": self.dropped,
            "time_shares": shares,
            "hint": ENDLESS_HINT if self.seems_endless else hint,
        }
