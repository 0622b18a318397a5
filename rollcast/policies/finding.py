"""From whatever the user names as the policy to a PolicySource."""

import inspect
import os
import sys
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.core.errors import InputError
from rollcast.core.settings import Settings
from rollcast.policies.builtin import RandomPolicy
from rollcast.policies.loaders import SUFFIXES, load_file, model_options
from rollcast.policies.ppo import CHECKPOINT
from rollcast.policies.source import PolicySource, remote_source
from rollcast.usercode import Portable

FORMS = "random, file.py:name, module:name, a .zip, .onnx or .pt2 file, one folder of those alone, or a ws:// address"


def agent_in(folder: Path) -> Path | None:
    """The one policy that a folder stands for, where it is not a folder of checkpoints."""
    from rollcast.policies.sb3.agent import zoo_agent

    return folder / CHECKPOINT if (folder / CHECKPOINT).is_file() else zoo_agent(folder)


def find_policy(policy: Any, settings: Settings) -> PolicySource:
    args = Portable(dict(settings.policy_args))
    if isinstance(policy, os.PathLike):
        policy = os.fspath(policy)
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return PolicySource("random", "", Portable(RandomPolicy), args)
    if not isinstance(policy, str):
        return _from_code(
            policy, PolicySource(usercode.name_of(policy), usercode.checksum(policy), Portable(policy), args), settings
        )
    if policy.startswith(("ws://", "wss://")):
        return remote_source(policy, settings.policy_args)
    if usercode.is_reference(policy):
        if policy.startswith("rollcast."):  # its checksum would change with each release, and stop runs from resuming
            return PolicySource(policy, "", policy, args)
        reference = usercode.absolute(policy)
        code, file = usercode.load(reference), usercode.load_module(reference.rpartition(":")[0]).__file__
        return _from_code(
            code, PolicySource(reference, usercode.checksum(Path(file)) if file else "", reference, args), settings
        )
    path = Path(os.path.abspath(os.path.expanduser(policy)))
    path = (path.is_dir() and agent_in(path)) or path
    if path.suffix not in SUFFIXES:
        raise InputError(f"{policy!r} is not a policy that Rollcast can load. Give {FORMS}.")
    return load_file(path, settings)


def _from_code(code: Any, source: PolicySource, settings: Settings) -> PolicySource:
    if "torch" in sys.modules and isinstance(code, sys.modules["torch"].nn.Module) and not hasattr(code, "act"):
        options = model_options(settings)
        args = Portable({"module": source.code, **options})
        details = {"deterministic": options["deterministic"]}
        return PolicySource(source.name, source.checksum, "rollcast.policies.networks:TorchPolicy", args, details)
    if not (hasattr(code, "act") or (callable(code) and not inspect.isclass(code))):
        saved = " Save a Stable-Baselines3 model, and give its .zip." * hasattr(code, "predict")
        raise InputError(
            f"{source.name} is not a policy. Give a function of one observation, or a class with "
            f"act(observations, context).{saved}"
        )
    if settings.deterministic is not None:
        raise InputError("--deterministic and --stochastic are for model files. Your own code takes --policy-arg.")
    return source
