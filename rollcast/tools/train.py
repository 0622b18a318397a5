"""`rollcast train`: PPO, built only on `Rollout`'s public interface."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.numpy
import threadpoolctl

from rollcast import usercode
from rollcast.analysis.results import BY_EPISODE, Evaluation
from rollcast.data.layout import Layout
from rollcast.data.normaliser import vector_paths
from rollcast.errors import InputError, RunError
from rollcast.learner.hyperparameters import Hyperparameters
from rollcast.options.checks import whole_number
from rollcast.options.keywords import EvaluationOptions
from rollcast.plan.place import Place
from rollcast.plan.preflight import Preflight
from rollcast.policies.formats.torch_policy import torch_device
from rollcast.policies.ppo import CHECKPOINT, CHECKPOINT_FORMAT, TRAINING_POLICY, Inputs, read_checkpoint, space_shapes
from rollcast.policies.weights import snapshot
from rollcast.recording.ledger import reading
from rollcast.recording.run_folder import LEDGER, replacing
from rollcast.rollout.evaluator import evaluation_options
from rollcast.rollout.rollout import Rollout
from rollcast.runtime.machine import available_cores
from rollcast.runtime.tasks import cancel

log = logging.getLogger("rollcast")
CHECKPOINT_SECONDS = 5
EVALUATED = ("network", "statistics")  # the sections of a checkpoint that an evaluation needs


def _has_episodes(folder: Path) -> bool:
    if not (folder / LEDGER).is_file():
        return False
    with reading(folder, untouched=True) as ledger:
        return bool(ledger.next_number())


class Training:
    """One run of `rollcast train`, new or resumed."""

    def __init__(
        self, env: object, steps: int, given: Mapping[str, object], device: str, best: int, options: dict[str, Any]
    ) -> None:
        self._env, self._goal = env, whole_number("steps", steps, 1, 10**15)
        self._best, self._options = whole_number("best", best, 0, 1000), options
        path = (Place(options.get("out"), bool(options.get("resume")), False).folder or Path()) / CHECKPOINT
        self._stored = read_checkpoint(path.read_bytes(), path) if options.get("resume") and path.is_file() else None
        stored = self._stored[0]["settings"] if self._stored else {}
        known = {name: stored[name] for name in asdict(Hyperparameters()) if name in stored}
        self.settings = Hyperparameters.from_mapping({**known, **given})
        if self._stored:
            for name in ("hidden", "normalize", "scale_rewards", "envs"):
                if json.dumps(getattr(self.settings, name)) != json.dumps(stored[name]):
                    raise InputError(
                        f"This is not the run to resume: {name} was {stored[name]}. Change it back, or choose another "
                        "--out."
                    )
        self.steps: int = self._stored[0]["steps"] if self._stored else 0
        self.evaluations: list[dict[str, Any]] = self._stored[0]["evaluations"] if self._stored else []
        # By their steps: the weights and statistics of the evaluations that are under way. The checkpoint holds them.
        self._under_way: dict[int, dict[str, Any]] = {}
        if self._stored:
            for steps in self._stored[0].get("under_way", ()):
                self._under_way[steps] = {name: self._stored[1].get(f"{name}-{steps}", {}) for name in EVALUATED}
        # Two batches at least, so that two cores have work. The width does not depend on the machine: runs repeat.
        width = max(
            size for size in range(1, max(1, min(16, self.settings.envs // 2)) + 1) if self.settings.envs % size == 0
        )
        workers = self.settings.envs // width
        defaults = {
            "envs_per_worker": width,
            "workers": workers if options.get("address") else min(workers, available_cores()),
        }
        keywords: dict[str, Any] = defaults | options | {"best": 0, "max_lag": self.settings.max_lag}
        self.rollout = Rollout(env, TRAINING_POLICY, **keywords)
        self._evaluation: EvaluationOptions = {
            "policy_args": {"deterministic": True},
            "best": self._best,
            "worst": self._best,  # the best often reach the limit long before the policy is good
            "envs_per_worker": None,
        }
        if self.settings.evaluations and self.rollout.folder:  # checked now, before the training's folder is written
            inherited = Preflight(env, TRAINING_POLICY, keywords).settings  # with those of a stored run
            Preflight(env, TRAINING_POLICY, evaluation_options(inherited, self.rollout.folder, self._evaluation))
        if options.get("resume") and not self._stored and _has_episodes(path.parent):
            raise InputError(f"{path} is gone, so the training cannot go on. Put it back, or choose another --out.")
        usercode.require("torch", "rollcast train")
        self._device = torch_device(device)

    async def run(self) -> None:
        async with self.rollout as rollout, contextlib.AsyncExitStack() as stack:
            self._prepare(stack)
            listings: list[asyncio.Task[None]] = []
            try:
                self._resume_evaluations(listings)
                await self._learn(rollout, listings)
                await asyncio.gather(*listings)
            finally:
                await cancel(listings)
                self._save()

    def _prepare(self, stack: contextlib.AsyncExitStack) -> None:
        import torch

        from rollcast.learner.ppo import Ppo

        rollout, settings = self.rollout, self.settings
        spaces = (rollout.observation_space, rollout.action_space)
        layout = Layout(rollout.observation_space)
        inputs = Inputs(spaces[0])
        for image in inputs.flattened_images:
            log.warning(
                f"The convolutions take one image with three axes, so {image} goes into the MLP as raw numbers, and "
                "little may be learned from it. Join or reshape the images with a wrapper, such as ReshapeObservation."
            )
        if inputs.image is None:
            torch.set_num_threads(1)  # more only slow a small MLP, and change the last bits of its first weights
            stack.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
        self._ppo = Ppo(*spaces, settings, self._options.get("seed", 0), self._device)
        self._paths: list[str] = []
        with contextlib.suppress(InputError):  # images alone have nothing to normalise
            self._paths = vector_paths(layout, settings.normalize)
        self._normalize(self._stored[1]["statistics"] if self._stored else None)
        if self._stored:
            self._ppo.restore(self._stored[1]["network"], self._stored[1]["optimiser"])
        self._shapes = space_shapes(*spaces)
        self._publish()
        self._save()

    def _normalize(self, statistics: Mapping[str, object] | None) -> None:
        settings = self.settings
        self.rollout.normalize(self._paths, rewards=settings.scale_rewards, gamma=settings.gamma, statistics=statistics)

    def _resume_evaluations(self, listings: list[asyncio.Task[None]]) -> None:
        """Each is played with the weights that it had."""
        is_last_listed = any(stage["steps"] == self.steps for stage in self.evaluations)
        if self.settings.evaluations and self.steps >= self._goal and not is_last_listed:
            self._under_way[self.steps] = self._good
        for steps, saved in list(self._under_way.items()):
            self._normalize(saved["statistics"])
            self.rollout.set_weights(saved["network"])
            self._evaluate(steps, saved, listings)
        if self._under_way:
            self._normalize(self._good["statistics"])
            self._publish()

    def _evaluate(self, steps: int, saved: Mapping[str, object], listings: list[asyncio.Task[None]]) -> None:
        """`saved` are the weights that the rollout has now."""
        self._under_way[steps] = {name: saved[name] for name in EVALUATED}
        evaluation = self.rollout.evaluate(self.settings.evaluation_episodes, label=steps, **self._evaluation)
        listings.append(asyncio.create_task(self._list_evaluation(evaluation)))

    async def _learn(self, rollout: Rollout, listings: list[asyncio.Task[None]]) -> None:
        settings, saved = self.settings, time.monotonic()
        count = -(-(self._goal - self.steps) // (settings.length * settings.envs))
        if count <= 0:
            return
        async for fragment in rollout.fragments(settings.length, settings.envs, count):
            before, unscaled = self.steps, self._paths and not self.steps
            # The first fragment was played before there were statistics, and only supplies them.
            if not (unscaled or await asyncio.to_thread(self._ppo.update, fragment, before / self._goal)):
                raise RunError(
                    f"The learner diverged after {before:,} steps: its weights became NaN or infinite. The checkpoint "
                    "holds the last good ones. Lower the learning_rate, and continue with --resume."
                )
            self.steps += fragment.rewards.size
            self._publish()
            evaluations_due = min(self.steps, self._goal) * settings.evaluations // self._goal
            if evaluations_due > before * settings.evaluations // self._goal:
                self._evaluate(self.steps, self._good, listings)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                self._save()
                saved = time.monotonic()

    def _publish(self) -> None:
        """Send the weights to the actors, and remember them as the last good ones."""
        self._good = snapshot({"network": self._ppo.network, "optimiser": self._ppo.optimiser})
        self.rollout.set_weights(self._good["network"])
        self._good["statistics"] = self.rollout.statistics

    async def _list_evaluation(self, evaluation: Awaitable[Evaluation]) -> None:
        """The training goes on meanwhile."""
        stage = await evaluation
        del self._under_way[stage.steps]
        self.evaluations.append({name: value for name, value in stage.items() if name not in BY_EPISODE})
        if stage.episodes:
            log.info(f"After {stage.steps:,} steps: mean return {stage.mean:,.2f} on {stage.episodes} fixed episodes")

    def _save(self) -> None:
        assert self.rollout.folder
        notes = {
            "format": CHECKPOINT_FORMAT,
            "steps": self.steps,
            "settings": asdict(self.settings),
            "evaluations": self.evaluations,
            "under_way": list(self._under_way),
        }
        notes |= {
            "env": str(self._env),
            "shapes": self._shapes,
            "normalised": self._paths,
            "scaled": self.settings.scale_rewards,
        }
        sections = self._good | {
            f"{name}-{steps}": each[name] for steps, each in self._under_way.items() for name in each
        }
        arrays = {f"{section}/{name}": array for section, each in sections.items() for name, array in each.items()}
        try:
            with replacing(self.rollout.folder / CHECKPOINT) as file:
                file.write(safetensors.numpy.save(arrays, {"rollcast": json.dumps(notes)}))
        except OSError as error:
            raise RunError(
                f"The checkpoint cannot be written: {error}. The last one is kept: make room, then --resume."
            ) from None
