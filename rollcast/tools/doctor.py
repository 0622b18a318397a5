"""Whether this machine can do what a run needs."""

import asyncio
import importlib.metadata
import shlex
import sys
from typing import Any, NamedTuple

from rollcast import plugins, usercode
from rollcast.actors.messages import ActorConfig
from rollcast.actors.probes.prober import probe_here
from rollcast.data.groups import Group
from rollcast.envs.external.batch import ExternalEnvSource, find_env
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import common_versions
from rollcast.envs.source import EnvSource
from rollcast.envs.wrappers import read_wrappers
from rollcast.errors import RollcastError
from rollcast.options.settings import EnvConfig, Settings
from rollcast.policies.finding import find_policy
from rollcast.runtime.backend import Needs
from rollcast.runtime.choice import open_backend
from rollcast.runtime.machine import available_cores
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor

# The most complete first: that is the one which the user chose.
OPENCV_WHEELS = ("opencv-contrib-python", "opencv-python", "opencv-contrib-python-headless", "opencv-python-headless")


class Check(NamedTuple):
    """One line of the report."""

    topic: str
    finding: str
    passed: bool = True


def examine(env: Any, env_args: dict[str, Any], address: str | None = None, **options: Any) -> list[Check]:
    config = EnvConfig(env_args=env_args, **options)
    source = find_env(env, config)
    group = Group(env=source.name, env_args=env_args, wrappers=read_wrappers(config))
    return asyncio.run(_examine_nodes(source, group, address)) if address else Doctor().examine(source, group)


async def _examine_nodes(source: EnvSource, group: Group, address: str) -> list[Check]:
    backend = await open_backend(Settings.from_keywords({"address": address}), usercode.named_files(group.named_values))

    async def examine_node(node: str, name: str) -> list[Check]:
        doctor = SupervisedActor(backend, Doctor, (), Needs(node=node), "The check keeps dying.")
        try:
            return [Check("node", name), *await doctor.call(Doctor.examine, source, group, common_versions())]
        except (ActorDiedError, RollcastError) as error:
            return [Check("node", f"{name}: are Rollcast and the environment installed there? {error}", False)]
        finally:
            await doctor.close()

    by_node = await asyncio.gather(
        *(examine_node(*node) for node in sorted(backend.nodes().items(), key=lambda node: node[1]))
    )
    await backend.close()
    return [check for checks in by_node for check in checks]


class Doctor:
    """Makes the checks on one machine."""

    def examine(self, source: EnvSource, group: Group, expected: dict[str, str] | None = None) -> list[Check]:
        versions = common_versions()
        checks = [Check("versions", ", ".join(f"{name} {version}" for name, version in versions.items()))]
        for name, version in (expected or {}).items():
            if versions.get(name) != version:
                checks.append(Check("versions", f"{name} is {versions.get(name, 'missing')}: install {version}", False))
        checks += [Check("cores", str(available_cores())), _opencv()]
        for name, problem in plugins.installed():
            checks.append(Check("plug-in", f"{name}: {problem}" if problem else name, not problem))
        found = probe_here(
            GroupSpec(group, source, find_policy(None, Settings())), ActorConfig.from_settings(Settings())
        )
        if isinstance(source, ExternalEnvSource):
            listed = ", ".join(f"{name.split()[0]} {version}" for name, version in found.versions.items())
            checks.append(Check("--python", f"{source.python}: {listed}"))
        checks.append(Check("replay", f"{source.name}: {found.reason}"))
        seconds, problem = found.traits.frame_seconds, found.traits.render_problem
        finding = (
            problem or f"{source.name} renders and encodes to H.264 at {1 / seconds if seconds else 0:,.0f} frames/s"
        )
        return [*checks, Check("video", finding, not problem)]


def _opencv() -> Check:
    """OpenCV's wheels all write the same `cv2` folder, and a package cannot depend on "any of them"."""
    wheels = {name: each.version for name in OPENCV_WHEELS for each in importlib.metadata.distributions(name=name)}
    if len(wheels) == 1:
        return Check("OpenCV", next(iter(wheels)))
    pip = f"{shlex.quote(sys.executable)} -m pip"
    if not wheels:
        return Check("OpenCV", f"It is missing: {pip} install opencv-python-headless", False)
    kept = next(iter(wheels))
    fix = f"{pip} uninstall -y {' '.join(sorted(wheels))} && {pip} install --no-deps {kept}=={wheels[kept]}"
    return Check(
        "OpenCV", f"{' and '.join(sorted(wheels))} overwrite each other. Rollcast works with either. Run: {fix}", False
    )
