"""Finds plug-ins through entry points. docs/reference/plugins.md has the interface of each group."""

import functools
import importlib.metadata
from pathlib import Path
from typing import Any, Literal

from rollcast.errors import InputError, explain, suggest

PluginGroup = Literal["envs", "policies", "exports", "sinks"]


@functools.cache
def built_in(group: PluginGroup) -> dict[str, importlib.metadata.EntryPoint]:
    """From the file that the package's metadata is made of, so they are found with no search, and in a bare clone."""
    own = importlib.metadata.PathDistribution(Path(__file__).parent).entry_points
    return {each.name: each for each in own.select(group=f"rollcast.{group}")}


@functools.cache
def _installed() -> importlib.metadata.EntryPoints:
    return importlib.metadata.EntryPoints(
        each
        for package in importlib.metadata.distributions()
        for each in package.entry_points
        if each.group.startswith("rollcast.") and package.name != "rollcast"
    )


def names(group: PluginGroup) -> list[str]:
    return [*built_in(group), *sorted(_installed().select(group=f"rollcast.{group}").names - built_in(group).keys())]


def exists(group: PluginGroup, name: str) -> bool:
    return name in built_in(group) or name in names(group)


def call(group: PluginGroup, name: str, given: object, argument: object) -> object:
    """Has a plug-in turn what the user has `given` into an environment or a policy."""
    function = load(group, name, str(given))
    try:
        result = function(argument)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The plug-in {name} could not load {given}:\n{explain(error)}") from None
    if result is None:
        raise InputError(f"The plug-in {name} gave None for {given}. It must return what it has loaded.")
    return result


def load(group: PluginGroup, name: str, flag: str) -> Any:
    """`flag` is where the user gave the name."""
    if name in built_in(group):
        return built_in(group)[name].load()
    found = {each.value: each for each in _installed().select(group=f"rollcast.{group}", name=name)}
    if not found:
        known = f"{flag} must be one of {', '.join(names(group))}" if names(group) else f"{flag} names a plug-in"
        raise InputError(
            f"{known}, and no installed package adds {name!r} to rollcast.{group}.{suggest(name, names(group))}"
        )
    if len(found) > 1:
        raise InputError(f"Two plug-ins in rollcast.{group} are called {name}: {' and '.join(found)}. Uninstall one.")
    try:
        return next(iter(found.values())).load()
    except Exception as error:
        raise InputError(
            f"The plug-in {name} cannot be loaded. Mend it or install it again.\n{explain(error)}"
        ) from None
