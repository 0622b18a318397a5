"""`rollcast.make_vec`: a Gymnasium VectorEnv whose environments live on the actors."""

import asyncio
import contextlib
import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollcast import usercode
from rollcast.analysis.results import Summary
from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.media.frames import tiled
from rollcast.media.window import Window
from rollcast.options.checks import one_of, whole_number
from rollcast.options.keywords import VectorOptions
from rollcast.options.settings import MOST_SLOTS, lists_keywords, options_tagged
from rollcast.private.libraries import add_info, call_before_threads_end
from rollcast.standalone.any_api import RAW_RETURN
from rollcast.vector.actor import batch_infos
from rollcast.vector.client import VectorClient, VectorStep
from rollcast.vector.slots import HostedSlots, Indices, call_method, set_attribute

Step = tuple[Any, Array, Array, Array, dict[str, Any]]
MODES = {key: mode for mode in AutoresetMode for key in (mode, mode.value, mode.name.lower())}


@lists_keywords(VectorOptions)
def make_vec(
    env: object,
    num_envs: int | None = None,
    *,
    autoreset_mode: AutoresetMode | Literal["next_step", "same_step", "disabled"] = "next_step",
    render_mode: Literal["rgb_array"] | None = None,
    **options: Unpack[VectorOptions],
) -> "HostedVectorEnv":
    """`num_envs` copies of an environment, or a list of them, as a vector environment that records its episodes.

    Keywords are those of `rollcast.run`. Closing it renders the videos and writes the summary.
    """
    listed = len(env) if isinstance(env, list | tuple) else None
    if listed and num_envs not in (None, listed):
        raise InputError(f"num_envs is {num_envs}, and the list has {listed} environments. Leave num_envs out.")
    size = whole_number("num_envs", (listed or 1) if num_envs is None else num_envs, 1, MOST_SLOTS, has_flag=False)
    if not isinstance(autoreset_mode, str | AutoresetMode) or autoreset_mode not in MODES:
        raise InputError(f"autoreset_mode must be next_step, same_step or disabled, not {autoreset_mode!r}.")
    for name in options.keys() & options_tagged("needs policy"):
        raise InputError(f"make_vec takes no {name}: your own code chooses the actions and the resets. Drop it.")
    one_of("capture", options.get("capture", "auto"), ("auto", "reuse", "live"))
    if render_mode not in (None, "rgb_array"):
        raise InputError('The render_mode of make_vec is always "rgb_array". For a window, call render(mode="window").')
    return HostedVectorEnv(VectorClient(env, int(size), dict(options)), MODES[autoreset_mode], options.get("seed"))


class HostedVectorEnv(VectorEnv[Any, Any, Any]):
    """What `make_vec` returns. It gives the same arrays as Gymnasium's `SyncVectorEnv`."""

    def __init__(self, client: VectorClient, mode: AutoresetMode, seed: int | None) -> None:
        self._client, self._slots = client, HostedSlots(client, seed)
        self.autoreset_mode, self.num_envs = mode, client.size
        self.metadata = client.metadata | {"autoreset_mode": mode}
        self.render_mode = "rgb_array"
        self.single_observation_space, self.single_action_space = copy.deepcopy(client.session.spaces)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._window: Window | None = None
        _close_at_exit(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """That of each environment."""
        return self.get_attr("np_random_seed")

    @property
    def folder(self) -> Path:
        """The run folder."""
        assert self._client.session.folder
        return self._client.session.folder

    @property
    def summary(self) -> Summary:
        """What `rollcast.run` returns. It is None until `close()`."""
        return cast(Summary, self._client.session.summary)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all environments, or those in `options["reset_mask"]`."""
        rows = np.arange(self.num_envs)
        options = None if options is None else dict(options)
        if options and "reset_mask" in options:
            mask = np.asarray(options.pop("reset_mask"))
            if mask.dtype != bool or mask.shape != rows.shape:
                raise InputError(f"reset_mask must be {self.num_envs} booleans, not {mask.dtype} {mask.shape}.")
            rows = rows[mask]
        seeds = self._slots.seeds(seed)
        result = self._slots.reset({row: (seeds[row], options) for row in rows.tolist()})
        return self._slots.tree(result.observations), self._batched(result)

    def step_async(self, actions: object) -> None:
        """Send the actions, and return at once."""
        self._slots.send_step(actions, self.autoreset_mode)

    def step_wait(self) -> Step:
        """Wait for the results of `step_async`."""
        result = self._slots.wait_step()
        return self._slots.tree(result.observations), *result[1:4], self._batched(result)

    def step(self, actions: object) -> Step:
        """Take one step in each environment."""
        self.step_async(actions)
        return self.step_wait()

    async def astep(self, actions: object) -> Step:
        """`step`, for asyncio. If cancelled, the step is still taken."""
        return await asyncio.to_thread(self.step, actions)

    async def areset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        """`reset`, for asyncio."""
        return await asyncio.to_thread(self.reset, **keywords)

    def _batched(self, result: VectorStep) -> dict[str, Any]:
        if not result.finals and (batched := batch_infos([each for each, _ in result.packed_infos])) is not None:
            return batched
        infos, batched = result.infos(), {}
        for info in (*infos, *(info for _, info in result.finals.values())):
            info.pop(RAW_RETURN, None)
        for row, info in enumerate(infos):
            if row in result.finals:
                final = dict(zip(("final_obs", "final_info"), result.finals[row], strict=True))
                batched = add_info(self, batched, final, row)
            batched = add_info(self, batched, info, row)
        return batched

    def call(self, name: str, *args: object, **keywords: object) -> tuple[Any, ...]:
        """A method's result, or an attribute's value, from each environment."""
        return tuple(self._slots.apply(call_method, (name, args, keywords)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute's value in each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute to one value in all environments, or from a list with one value for each."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(f"set_attr got {len(values)} values for {self.num_envs} environments. Give one for each.")
        self._client.apply(set_attribute, {row: (name, value) for row, value in enumerate(values)})

    def render(self, indices: Indices = None, mode: Literal["list", "tiled", "window"] = "list", **args: object) -> Any:
        """Images of all or some environments, or None if they cannot. Other keywords go to their `render`."""
        if mode not in ("list", "tiled", "window"):
            raise InputError(f"render() takes the mode list, tiled or window, not {mode!r}.")
        rows = self._slots.slots_at(indices)
        self._window = self._window or (Window(self._client.session.spec.env.name) if mode == "window" else None)
        found = self._client.render(rows, args)
        images = [image for row in rows if not isinstance(image := found[row], str)]
        if problems := [each for each in found.values() if isinstance(each, str)]:
            warnings.warn(f"The environment cannot render: {problems[0]}", stacklevel=2)
            return None
        if mode == "list" or not images:
            return images
        return self._window.show(tiled(images)) if mode == "window" and self._window else tiled(images)

    def as_sb3(self) -> Any:
        """The same environments as a Stable-Baselines3 VecEnv. From then on, step through that alone."""
        usercode.require("stable_baselines3", "as_sb3()")
        from rollcast.vector.sb3 import Sb3VecEnv

        self.autoreset_mode = self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        return Sb3VecEnv(self, self._slots)

    def close_extras(self, **keywords: object) -> None:
        _OPEN.discard(self)
        if self._window:
            self._window.close()
        self._client.close()


_OPEN: set[HostedVectorEnv] = set()


def _close_at_exit(envs: HostedVectorEnv) -> None:
    """Much training code never closes its environments."""
    if not _OPEN:
        call_before_threads_end(_close_all)
    _OPEN.add(envs)


def _close_all() -> None:
    for envs in list(_OPEN):
        with contextlib.suppress(KeyboardInterrupt):
            envs.close()
