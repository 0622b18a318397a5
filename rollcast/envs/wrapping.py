"""Wrappers by name, with their arguments. They are stored with the run, so replays get them too."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from rollcast import usercode
from rollcast.core.errors import InputError, explain, suggest
from rollcast.core.groups import FIRST_RULES
from rollcast.envs.wrappers import FlattenPaths, StackFrames, atari
from rollcast.options.settings import EnvConfig
from rollcast.standalone.signatures import with_booleans_read
from rollcast.standalone.variables import own_copy
from rollcast.usercode import Portable

Choice = tuple[str | Portable, dict[str, Any]]
BUILT_IN = {"Atari": atari, "FlattenPaths": FlattenPaths, "StackFrames": StackFrames}
WORDS = {"true": True, "false": False, "null": None}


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


def _is_pair(value: Any) -> bool:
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


def wrap(env: Any, wrappers: Sequence[Sequence[Any]], rules: int, for_agents: bool = False) -> Any:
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
