"""Turns a block of steps into a part of a fragment."""

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.blocks.collector import has_bad_reward
from rollcast.actors.blocks.interface import StepBlock
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.collectors.reports import EXTRA
from rollcast.core.fragments import FragmentPart


def fragment_of(block: StepBlock, jobs: SlotJobs, version: int, batch: EnvBatch) -> FragmentPart:
    """`jobs` are as they were before the block. An episode that failed is truncated at its last good step."""
    assert block.next_observations is not None
    ended, failed = block.terminated | block.truncated, has_bad_reward(block.columns["rewards"])
    first = np.concatenate([~jobs.in_play[None], ended[:-1]])
    terminated, truncated = block.terminated & ~failed, block.truncated & ~failed
    truncated[:-1] |= failed[1:] & ~first[1:]
    actions = block.columns["actions"].copy()
    actions[failed] = batch.action_layout.blank(1)[0]
    columns = {
        "actions": actions.astype(batch.action_layout.dtype, copy=False),
        "rewards": np.where(failed, 0, block.columns["rewards"]).astype(np.float64),
        "episodes": jobs.at(np.arange(ended.shape[1]), ended.cumsum(axis=0) - ended)["episode"].copy(),
        "versions": np.full(ended.shape, version),
        "first": first,
        "active": ~failed,
        "terminated": terminated,
        "truncated": truncated,
    }
    observed, boxed = batch.observation_layout, block.columns["observations"]
    observations = observed.unboxed(boxed.reshape(ended.size, *boxed.shape[2:])).reshape(*ended.shape, *observed.shape)
    return FragmentPart(
        observed,
        batch.action_layout,
        np.concatenate([observations, block.next_observations[-1:]]),
        block.next_observations[terminated | truncated],
        columns,
        {name.removeprefix(EXTRA): column for name, column in block.columns.items() if name.startswith(EXTRA)},
    )
