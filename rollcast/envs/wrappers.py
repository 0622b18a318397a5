"""Rollcast's own wrappers, and wrappers by name. Run folders name this module, so it stays where it is."""

import ast
import inspect
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast import usercode
from rollcast.data.groups import FIRST_RULES
from rollcast.data.layout import Layout, nest, space_like
from rollcast.envs.raw_score import Env, Step
from rollcast.errors import InputError, explain, suggest
from rollcast.options.settings import EnvConfig
from rollcast.private.libraries import stop_frame_skipping
from rollcast.standalone.signatures import with_booleans_read
from rollcast.standalone.variables import own_copy
from rollcast.usercode import Portable

Wrapper = gym.Wrapper[Any, Any, Any, Any]
Choice = tuple[str | Portable, dict[str, Any]]
WORDS = {"true": True, "false": False, "null": None}


class StackFrames(Wrapper, gym.utils.RecordConstructorArgs):
    """Replaces the observation's entry at `path` with its last `size` values, oldest first.

    They lie along a new `axis`, or with `join` along one that exists. An episode starts with copies of
    its first value, or with zeros before it if `padding` is "zero".
    """

    def __init__(
        self, env: Env, path: str = "/", size: int = 4, axis: int = 0, join: bool = False, padding: str = "reset"
    ) -> None:
        if not hasattr(env, "observation_space"):
            raise InputError(
                f"StackFrames wraps an environment, not {env!r}. For a run, give wrappers=['StackFrames(size=2)']."
            )
        gym.utils.RecordConstructorArgs.__init__(self, path=path, size=size, axis=axis, join=join, padding=padding)
        super().__init__(env)
        self._layout = Layout(env.observation_space)
        # A flat key may begin with a slash itself.
        places = {"/" + each.strip("/"): place for place, each in enumerate(self._layout.leaves)}
        self._place = places.get("/" + path.strip("/"), -1)
        leaves = [leaf for _, leaf in self._layout.leaves.values()]
        if self._place < 0 or not isinstance(leaf := leaves[self._place], spaces.Box):
            raise InputError(
                f"StackFrames needs the path of a Box, and {path!r} is not one. The paths are: {', '.join(places)}."
            )
        if type(size) is not int or not 1 <= size <= 1024 or padding not in ("reset", "zero"):
            raise InputError("StackFrames takes a size from 1 to 1024, and the padding 'reset' or 'zero'.")
        if type(axis) is not int or not -(axes := len(leaf.shape) + (not join)) <= axis < axes:
            raise InputError(f"StackFrames has no axis {axis!r} for the shape {leaf.shape}. Choose another.")
        self._axis = axis
        self._join = join
        self._zeros = padding == "zero"
        self._dtype = leaf.dtype
        self._frames: deque[Any] = deque(maxlen=size)
        low, high = (np.minimum(leaf.low, 0), np.maximum(leaf.high, 0)) if self._zeros else (leaf.low, leaf.high)
        dtype: Any = leaf.dtype
        leaves[self._place] = spaces.Box(self._stacked([low] * size), self._stacked([high] * size), dtype=dtype)
        self.observation_space = space_like(env.observation_space, iter(leaves))

    def _stacked(self, frames: Any) -> Any:
        return np.concatenate(frames, self._axis) if self._join else np.stack(frames, self._axis)

    def _observe(self, observation: object) -> Any:
        parts = list(self._layout.parts(observation))
        frame = np.array(parts[self._place], self._dtype)  # a copy: the environment may reuse its array
        if not self._frames:
            self._frames.extend([np.zeros_like(frame) if self._zeros else frame] * (self._frames.maxlen or 0))
        self._frames.append(frame)
        parts[self._place] = self._stacked(self._frames)
        return nest(self._layout.space, iter(parts))

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self._frames.clear()
        observation, info = self.env.reset(**keywords)
        return self._observe(observation), info

    def step(self, action: object) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(observation), reward, terminated, truncated, info


class FlattenPaths(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Turns nested observations, and their space, into one dict with keys such as "/arm/joints"."""

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._layout = Layout(env.observation_space)
        if not self._layout.nested:
            raise InputError(f"FlattenPaths needs Dict or Tuple observations, not {env.observation_space}. Drop it.")
        self._paths = ["/" + path.lstrip("/") for path in self._layout.leaves]
        leaves = [leaf for _, leaf in self._layout.leaves.values()]
        self.observation_space = spaces.Dict(list(zip(self._paths, leaves, strict=True)))

    def observation(self, observation: object) -> Mapping[str, Any]:
        return dict(zip(self._paths, self._layout.parts(observation), strict=True))


class _PressFire(Wrapper, gym.utils.RecordConstructorArgs):
    """Some games wait for FIRE at their start and after each lost life, and a policy may never press it."""

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        game: Any = env.unwrapped
        self._fire, self._lives = game.get_action_meanings().index("FIRE"), 0

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        _, first = self.env.reset(**keywords)
        observation, _, _, _, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return observation, first | info

    def step(self, action: object) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            observation, more, terminated, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, info


def atari(env: Env, stack: int = 4, clip_rewards: bool = True, **preprocessing: Any) -> Env:
    """The standard preprocessing. Other keywords go to Gymnasium's AtariPreprocessing."""
    game: Any = env.unwrapped
    if not hasattr(game, "ale"):
        raise InputError(
            "The Atari wrapper is for ALE games, such as ALE/Breakout-v5, in this interpreter. Drop it. With --python, "
            "apply gymnasium.wrappers.AtariPreprocessing in a function that builds the game."
        )
    stop_frame_skipping(game)  # the preprocessing skips frames itself, as it must see the last two
    env = gym.wrappers.AtariPreprocessing(env, **preprocessing)
    env.metadata = env.metadata | {"render_fps": 60 / env.frame_skip}
    if "FIRE" in game.get_action_meanings() and isinstance(env.action_space, spaces.Discrete):
        env = _PressFire(env)
    if clip_rewards:  # records keep the score from beneath it
        env = gym.wrappers.ClipReward(env, -1, 1)
    return gym.wrappers.FrameStackObservation(env, stack) if stack > 1 else env


BUILT_IN = {"Atari": atari, "FlattenPaths": FlattenPaths, "StackFrames": StackFrames}


def is_named_code(name: str | Portable) -> bool:
    return isinstance(name, str) and usercode.is_reference(name)


def find_wrapper(name: str | Portable) -> Any:
    if isinstance(name, Portable) or usercode.is_reference(name):
        return usercode.resolve(name)
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name not in gym.wrappers.__all__:
        hint = suggest(name, [*BUILT_IN, *gym.wrappers.__all__])
        raise InputError(f"There is no wrapper {name!r}.{hint} For your own, write file.py:name.")
    return getattr(gym.wrappers, name)


def read_wrappers(config: EnvConfig) -> tuple[Choice, ...]:
    """Each is `Name`, `Name(arguments)`, a class or function, or a pair of one and its keywords."""
    given = config.wrappers
    if isinstance(given, str) or callable(given) or _is_pair(given):
        given = [given]
    if not isinstance(given, Sequence | None):
        raise InputError(f"wrappers must be a list, such as ['StackFrames(size=4)'], not {given!r}.")
    return tuple(_choice(each, may_import=config.python is None) for each in given or ())


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], Mapping)


def _choice(given: Any, may_import: bool) -> Choice:
    wrapper, keywords = given if _is_pair(given) else (given, {})
    if callable(wrapper):
        for name in (getattr(wrapper, "__name__", ""), usercode.name_of(wrapper)):  # so that the folder can name it
            if usercode.is_reference(name) or BUILT_IN.get(name, vars(gym.wrappers).get(name)) is wrapper:
                return name, dict(keywords)
        return Portable(wrapper), dict(keywords)
    if not isinstance(wrapper, str):
        raise InputError(f"{given!r} is not a wrapper. Give a name, a class, or a pair of one and a dict.")
    call = re.fullmatch(r"(.*?\w)\s*(\(.*\))", wrapper.strip(), re.S)
    name = call[1] if call else wrapper.strip()
    if not call and re.search(r"[(=]", name) and not usercode.is_reference(name):
        raise InputError(f"The wrapper {wrapper!r} cannot be read. Write it as 'Name(key=value, other=value)'.")
    found = find_wrapper(name) if may_import or not is_named_code(name) else lambda env: env  # its arguments need names
    arguments = _arguments(name, found, call[2]) if call else {}
    return usercode.absolute(name) if usercode.is_reference(name) else name, arguments | dict(keywords)


def _arguments(name: str, wrapper: Any, text: str) -> dict[str, Any]:
    def value(node: ast.expr) -> Any:
        return WORDS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        call: Any = ast.parse("f" + text, mode="eval").body
        names = list(inspect.signature(wrapper).parameters)[1 : len(call.args) + 1]
        positional = dict(zip(names, map(value, call.args), strict=True))
        return positional | {keyword.arg: value(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"The arguments {text} of {name} cannot be read. Write plain values, with quotes around text: "
            "\"StackFrames(path='/camera', size=4)\"."
        ) from None


def wrap(env: object, wrappers: Sequence[Sequence[Any]], rules: int, for_agents: bool = False) -> Any:
    """With `for_agents`, the environment and its wrappers are PettingZoo's."""
    for name, args in wrappers:
        wrapper = find_wrapper(name)
        try:
            env = wrapper(env, **own_copy(args if rules == FIRST_RULES else with_booleans_read(wrapper, args)))
        except InputError:
            raise
        except Exception as error:
            advice = (
                "\nWith several agents, a wrapper must take and give a PettingZoo ParallelEnv." if for_agents else ""
            )
            raise InputError(f"The wrapper {name} could not be applied:\n{explain(error)}{advice}") from None
        if not (hasattr(env, "possible_agents") if for_agents else isinstance(env, gym.Env)):
            raise InputError(f"The wrapper {name} gave a {type(env).__name__}. It must return an environment.")
    return env
