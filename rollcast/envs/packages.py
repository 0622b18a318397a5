"""Which installed packages supply an environment."""

import contextlib
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Iterable
from typing import Any

from gymnasium.envs.registration import EnvSpec

PACKAGES = ("rollcast", "ray", "gymnasium", "numpy", "av", "Box2D", "mujoco", "ale-py", "minigrid", "envpool", "torch")


def common_versions() -> dict[str, str]:
    """The versions of Python, and of the packages that many environments depend on."""
    return {"python": platform.python_version()} | installed_versions(PACKAGES)


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def supplying_packages(name: str, maker: Any, env: Any) -> dict[str, str]:
    """The versions, by package, behind `package:Id`, the user's class or factory, and each layer of the environment."""
    maker = maker.entry_point if isinstance(maker, EnvSpec) else maker
    modules, seen = {getattr(getattr(maker, "func", maker), "__module__", None), name.rpartition(":")[0]}, set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        modules.update(kind.__module__ for kind in type(env).__mro__)
        env = _inner(env)
    tops = {module.partition(".")[0] for module in modules if isinstance(module, str)} - sys.stdlib_module_names
    return {name: version for top in sorted(tops - {"rollcast"}) for name, version in _versions(top).items()}


def _inner(env: Any) -> Any:
    """What a wrapper, an adapter or a vector environment holds."""
    attributes = getattr(env, "__dict__", {})
    if isinstance(copies := attributes.get("envs"), list) and copies:
        return copies[0]
    return next((attributes[name] for name in ("env", "_env", "source") if name in attributes), None)


@functools.cache
def _versions(top: str) -> dict[str, str]:
    module = sys.modules.get(top)
    if not (hasattr(module, "__path__") or "-packages" in (getattr(module, "__file__", None) or "")):
        return {}  # a file of the user's
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # most are named as their module
        package = importlib.metadata.distribution(top)
        return {package.name: package.version}
    return {name: importlib.metadata.version(name) for name in importlib.metadata.packages_distributions().get(top, ())}
