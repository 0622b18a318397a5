"""The contracts that plug-ins keep, as checks for their own tests. Each raises AssertionError for a broken one."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rollcast
from rollcast import plugins
from rollcast.actors.playback import RESET, Playback, play_actions
from rollcast.analysis.results import Summary
from rollcast.data.groups import EnvTraits, Group
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.envs.source import EnvSource

__all__ = ["check_env_batch", "check_env_kind", "check_export", "check_policy_format", "check_sink"]
WIDTH, EPISODES, STEPS = 3, 7, 40


@contextlib.contextmanager
def _short_run(env: object, policy: object = "random", **options: object) -> Iterator[Summary]:
    for name, problem in plugins.installed():
        assert not problem, f"{name}: {problem}"
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"workers": 0, "best": 0, "progress": False, "out": Path(folder, "run")}
        summary = rollcast.run(env, policy, **{"episodes": EPISODES, "max_steps": STEPS, **quiet, **options})
        assert not summary.errors, summary.first_errors[0]["error"]
        assert not summary.warnings, summary.warnings[0]
        yield summary


def _outcomes(summary: Summary) -> list[tuple[object, ...]]:
    return [(row["seed"], row["return"], row["length"]) for row in rollcast.open(summary.folder).rows()]


def check_env_kind(env: object, env_args: Mapping[str, object] | None = None, workers: int = 1) -> None:
    """`env`, such as "mykind:Task", plays, and can be sent to `workers` processes. If it has seeds, it repeats."""
    with (
        _short_run(env, env_args=env_args or {}) as here,
        _short_run(env, env_args=env_args or {}, workers=workers) as there,
    ):
        assert here.episodes == there.episodes == EPISODES, "Episodes are missing."
        assert (here.length["max"] or 0) <= STEPS, "An episode went on beyond max_steps."
        if _outcomes(here)[0][0] is not None:
            assert _outcomes(here) == _outcomes(there), "The workers played other episodes than this process."
            assert not rollcast.verify(here.folder, env=env, workers=0).differing, "A replay differs from its episode."


def check_env_batch(env: object, env_args: Mapping[str, object] | None = None) -> None:
    """For an `env` that stands for a subclass of `rollcast.EnvBatch` whose slots have seeds of their own."""
    group = Group(traits=EnvTraits(width=WIDTH), env_args=dict(env_args or {}), max_steps=STEPS)
    spec = GroupSpec(group, EnvSource.find(env))
    with contextlib.closing(open_batch(spec)) as batch:
        alone = [_play(batch, {0: seed})[0] for seed in range(WIDTH)]
        assert all(each.has_ended for each in alone), "An episode must be truncated after group.max_steps steps."
        together = _play(batch, dict(enumerate(range(WIDTH))))
        assert all(map(Playback.repeats, alone, together)), "An episode depends on its slot, or on other episodes."
        batch.reset(1, 0, 0)
        before = batch.observation_layout.fingerprints(batch.observations[1:2])
        _play(batch, {0: 1})
        after = batch.observation_layout.fingerprints(batch.observations[1:2])
        assert (before == after).all(), "A slot that is not active must keep its observation."
        rewards, ends = batch.step(np.zeros(WIDTH, bool), batch.action_layout.blank(WIDTH))
        assert not ends, "A step of no slots must end no episode."
        assert rewards.dtype == np.float64 and len(rewards) == WIDTH, "step() must give a float64 for each slot."
        batch.close()
        assert _play(batch, {0: 0})[0].repeats(alone[0]), "reset() must work after close()."
    with contextlib.closing(open_batch(spec.with_group(max_steps=1))) as batch:
        (short,) = _play(batch, {0: 0})
        assert short.has_ended and len(short.rewards) == 1, "An episode must be truncated after group.max_steps steps."


def _play(batch: EnvBatch, seeds: Mapping[int, int]) -> list[Playback]:
    """`seeds` are by slot. Every episode gets the same random actions."""
    playbacks = {slot: Playback(batch.observation_layout, others=False) for slot in seeds}
    for slot, seed in seeds.items():
        batch.reset(slot, seed, seed)
        playbacks[slot].take_fingerprint(batch, slot, RESET)
    actions = batch.action_layout.random(STEPS, seed=0)
    list(play_actions(batch, playbacks, (actions[[step] * WIDTH] for step in range(STEPS))))
    for each in playbacks.values():
        assert not each.error, f"A step failed: {each.error!r}"
    return list(playbacks.values())


def check_policy_format(path: str | Path, env: object, workers: int = 1, trust_code: bool = False) -> None:
    """The model file plays in `env`, and alike on `workers` processes. One that is cut off is bad input."""
    path = Path(path)
    assert plugins.exists("policies", path.suffix[1:]), f"No plug-in in rollcast.policies is named {path.suffix[1:]}."
    with _short_run(env, path, trust_code=trust_code) as here:
        with _short_run(env, path, trust_code=trust_code, workers=workers) as there:
            assert _outcomes(here) == _outcomes(there), "The workers played other episodes than this process."
        (cut_off := Path(here.folder).with_name(path.name)).write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with contextlib.suppress(rollcast.InputError), _short_run(env, cut_off, trust_code=trust_code):
            raise AssertionError("Half of the file was played. load() must raise for one that is still being written.")


def check_export(name: str, env: object = "CartPole-v1") -> None:
    """The format writes the path that it is given and nothing beside it, and its content follows the choice."""
    with _short_run(env) as summary:
        run, sizes = rollcast.open(summary.folder, env), []
        for best in (1, EPISODES):
            folder = Path(summary.folder).with_name(f"best-{best}")
            out = folder / f"export{plugins.load('exports', name, '--to').suffix}"
            run.export(name, out, best=best, workers=0)
            assert list(folder.iterdir()) == [out], "write() must make only the path that it is given."
            sizes.append(sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()))
        assert 0 < sizes[0] < sizes[1], "An export of more episodes must hold more."


def check_sink(name: str, env: object = "CartPole-v1") -> Sequence[Summary]:
    """The sink takes every row, also across a resume. Gives both summaries, to compare with what it has received."""
    more: dict[str, Any] = {"track": name, "resume": True, "episodes": 2 * EPISODES}
    with _short_run(env, track=name) as first, _short_run(env, out=first.folder, **more) as second:
        return first, second
