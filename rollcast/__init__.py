"""Rollouts for reinforcement learning: play on many actors, record every episode, keep the best videos."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollcast.analysis.results import Branching, Comparison, Evaluation, Summary, Verification
    from rollcast.data.records import Episode
    from rollcast.data.transitions import Fragment
    from rollcast.envs.batch import EnvBatch, EpisodeEnd
    from rollcast.envs.wrappers import FlattenPaths, StackFrames
    from rollcast.errors import InputError, RollcastError, RunError
    from rollcast.learner.replay_buffer import ReplayBuffer
    from rollcast.policies.interface import Chunk, Context, Decision
    from rollcast.policies.jax_policy import JaxPolicy
    from rollcast.rollout.rollout import Individual, Rollout
    from rollcast.tools.best import Runs, open_all
    from rollcast.tools.branch import branch
    from rollcast.tools.compare.compare import compare
    from rollcast.tools.export.interface import Export, ExportFormat
    from rollcast.tools.run import run
    from rollcast.tools.stored import Run
    from rollcast.tools.stored import open_run as open  # noqa: A004
    from rollcast.tools.verify import verify
    from rollcast.vector.driver import Driver
    from rollcast.vector.make_vec import HostedVectorEnv, make_vec

__all__ = [
    "Branching",
    "Chunk",
    "Comparison",
    "Context",
    "Decision",
    "Driver",
    "EnvBatch",
    "Episode",
    "EpisodeEnd",
    "Evaluation",
    "Export",
    "ExportFormat",
    "FlattenPaths",
    "Fragment",
    "HostedVectorEnv",
    "Individual",
    "InputError",
    "JaxPolicy",
    "ReplayBuffer",
    "RollcastError",
    "Rollout",
    "Run",
    "RunError",
    "Runs",
    "StackFrames",
    "Summary",
    "Verification",
    "branch",
    "compare",
    "make_vec",
    "open",
    "open_all",
    "run",
    "verify",
]

# Imported on first use, so that `rollcast --help` answers at once.
_HOMES = {
    **dict.fromkeys(("Branching", "Comparison", "Evaluation", "Summary", "Verification"), "analysis.results"),
    **dict.fromkeys(("EnvBatch", "EpisodeEnd"), "envs.batch"),
    **dict.fromkeys(("Export", "ExportFormat"), "tools.export.interface"),
    "Chunk": "policies.interface",
    "Context": "policies.interface",
    "Decision": "policies.interface",
    "JaxPolicy": "policies.jax_policy",
    "Driver": "vector.driver",
    "FlattenPaths": "envs.wrappers",
    "StackFrames": "envs.wrappers",
    **dict.fromkeys(("HostedVectorEnv", "make_vec"), "vector.make_vec"),
    "Episode": "data.records",
    "Fragment": "data.transitions",
    "Individual": "rollout.rollout",
    "ReplayBuffer": "learner.replay_buffer",
    "InputError": "errors",
    "RollcastError": "errors",
    "Rollout": "rollout.rollout",
    "RunError": "errors",
    **dict.fromkeys(("Runs", "open_all"), "tools.best"),
    "branch": "tools.branch",
    "compare": "tools.compare.compare",
    **dict.fromkeys(("Run", "open"), "tools.stored"),
    "run": "tools.run",
    "verify": "tools.verify",
}


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'rollcast' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"rollcast.{_HOMES[name]}"), "open_run" if name == "open" else name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return __all__
