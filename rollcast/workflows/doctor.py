"""Whether this machine can do what a run needs."""

import contextlib
import importlib.metadata
from typing import Any, NamedTuple

from rollcast.actors.probe import REASONS, Probe
from rollcast.core.jobs import Group
from rollcast.envs.source import EnvSource
from rollcast.rollout.description import package_versions
from rollcast.runtime.threads import available_cores

OPENCV_WHEELS = {"opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless"}


class Check(NamedTuple):
    topic: str
    finding: str
    passed: bool = True


def examine(env: Any, env_args: dict[str, Any]) -> list[Check]:
    return Doctor().examine(EnvSource.find(env), env_args)


class Doctor:
    def examine(self, source: EnvSource, env_args: dict[str, Any]) -> list[Check]:
        checks = [Check("versions", ", ".join(f"{name} {version}" for name, version in package_versions().items()))]
        checks += [Check("cores", str(available_cores())), _opencv()]
        with contextlib.closing(Probe(source, Group(env=source.name, env_args=env_args))) as probe:
            checks.append(Check("replay", f"{source.name}: {REASONS[probe.choose()[1]]}"))
            seconds, problem, _ = probe.try_rendering()
        finding = (
            problem or f"{source.name} renders and encodes to H.264 at {1 / seconds if seconds else 0:,.0f} frames/s"
        )
        return [*checks, Check("video", finding, not problem)]


def _opencv() -> Check:
    wheels = sorted({each.name for each in importlib.metadata.distributions()} & OPENCV_WHEELS)
    if len(wheels) == 1:
        return Check("OpenCV", wheels[0])
    found = f"{' and '.join(wheels)} overwrite each other: uninstall both, then" if wheels else "It is missing:"
    return Check("OpenCV", f"{found} pip install opencv-python-headless", False)
