"""Rollouts for reinforcement learning: play on many actors, record every episode, keep the best videos."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
    from rollcast.adapters.driver import Driver
    from rollcast.adapters.vector import make_vec
    from rollcast.core.errors import InputError, RollcastError, RunError
    from rollcast.core.fragments import Fragment
    from rollcast.core.records import Episode
    from rollcast.envs.wrappers import FlattenPaths, StackFrames
    from rollcast.learner.replay_buffer import ReplayBuffer
    from rollcast.policies.interface import Chunk, Context, Decision
    from rollcast.policies.jax_policy import JaxPolicy
    from rollcast.results import Branching, Comparison, Evaluation, Summary, Verification
    from rollcast.rollout.rollout import Individual, Rollout
    from rollcast.workflows.branch import branch
    from rollcast.workflows.compare.compare import compare
    from rollcast.workflows.export.interface import Export, ExportFormat
    from rollcast.workflows.run import run
    from rollcast.workflows.stored import open_run as open  # noqa: A004
    from rollcast.workflows.verify import verify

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
    "Individual",
    "InputError",
    "JaxPolicy",
    "ReplayBuffer",
    "RollcastError",
    "Rollout",
    "RunError",
    "StackFrames",
    "Summary",
    "Verification",
    "branch",
    "compare",
    "make_vec",
    "open",
    "run",
    "verify",
]

# Imported on first use, so that `rollcast --help` answers at once.
_HOMES = {
    **dict.fromkeys(("Branching", "Comparison", "Evaluation", "Summary", "Verification"), "results"),
    **dict.fromkeys(("EnvBatch", "EpisodeEnd"), "actors.batches.interface"),
    **dict.fromkeys(("Export", "ExportFormat"), "workflows.export.interface"),
    "Chunk": "policies.interface",
    "Context": "policies.interface",
    "Decision": "policies.interface",
    "JaxPolicy": "policies.jax_policy",
    "Driver": "adapters.driver",
    "FlattenPaths": "envs.wrappers",
    "StackFrames": "envs.wrappers",
    "make_vec": "adapters.vector",
    "Episode": "core.records",
    "Fragment": "core.fragments",
    "Individual": "rollout.rollout",
    "ReplayBuffer": "learner.replay_buffer",
    "InputError": "core.errors",
    "RollcastError": "core.errors",
    "Rollout": "rollout.rollout",
    "RunError": "core.errors",
    "branch": "workflows.branch",
    "compare": "workflows.compare.compare",
    "open": "workflows.stored",
    "run": "workflows.run",
    "verify": "workflows.verify",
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
