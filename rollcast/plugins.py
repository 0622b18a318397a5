"""Finds plug-ins through entry points. docs/plugins.md has the interface of each group."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from rollcast.errors import InputError, explain, suggest

PluginGroup = Literal["envs", "policies", "exports", "sinks", "suites"]
SUITE = "suite:"  # before the name of a suite, in place of an environment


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
    return loaded_by(load(group, name, str(given)), f"The plug-in {name}", given, argument)


def loaded_by(function: Callable[[Any], object], who: str, given: object, argument: object) -> object:
    try:
        result = function(argument)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{who} could not load {given}:\n{explain(error)}") from None
    if result is None:
        raise InputError(f"{who} gave None for {given}. It must return what it has loaded.")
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
    return _loaded(next(iter(found.values())))


def _loaded(entry: importlib.metadata.EntryPoint) -> object:
    named = f"The plug-in {entry.name} = {entry.value!r} of {entry.dist.name if entry.dist else entry.group}"
    try:
        found = entry.load()
    except Exception as error:
        raise InputError(f"{named} cannot be loaded. Mend it or install it again.\n{explain(error)}") from None
    is_export = entry.group == "rollcast.exports"
    if not (hasattr(found, "holds_observations") if is_export else callable(found)):
        wanted = "a rollcast.ExportFormat(write, suffix)" if is_export else "a function or a class"
        raise InputError(f"{named} must name {wanted}, and names a {type(found).__name__}.")
    return found


def installed() -> Iterator[tuple[str, str]]:
    """Each of the other packages' plug-ins, with the reason why it cannot be used, if there is one."""
    groups = {f"rollcast.{group}": group for group in get_args(PluginGroup)}
    for each in _installed():
        problem = ""
        if each.group not in groups:
            problem = f"There is no such group. Use one of {', '.join(groups)}."
        elif each.name in built_in(groups[each.group]):
            problem = "It is not used, because Rollcast has one of that name. Give it another."
        elif each.name.startswith("."):
            problem = "Its name must not begin with a dot."
        else:
            try:
                load(groups[each.group], each.name, each.name)
            except InputError as error:
                problem = str(error)
        yield f"{each.name} in {each.group}", problem
