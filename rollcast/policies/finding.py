"""From whatever the user names as the policy to a PolicySource."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rollcast import plugins, usercode
from rollcast.data.arrays import is_tensor
from rollcast.errors import InputError
from rollcast.options.checks import is_label
from rollcast.options.settings import Settings
from rollcast.policies.fetching import fetched
from rollcast.policies.formats.loaders import (
    ModelFile,
    format_of_folder,
    load_torch,
    model_options,
    read_bytes,
    torch_file_kind,
)
from rollcast.policies.formats.sb3_agent import HeldModel, agent_of, held_model
from rollcast.policies.formats.sb3_files import agent_in_folder
from rollcast.policies.function import FLAGS_REFUSED
from rollcast.policies.jax_policy import JaxPolicy, weights_digest
from rollcast.policies.kinds import has_action_method, is_batched, is_called_directly
from rollcast.policies.ppo import CHECKPOINT, TRAINING_POLICY, PpoPolicy
from rollcast.policies.remote.source import remote_source
from rollcast.policies.sampling import RandomPolicy
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.usercode import Portable

FORMS = "random, file.py:name, module:name, a .zip, .onnx, .pt2 or .pt file, a checkpoint's folder, or a ws:// address"


class _Default(str):
    """A default value. It equals the same text from a user, but `is` tells the two apart."""


NO_POLICY = _Default("random")  # the default, where the user named none


def agent_in(folder: Path) -> Path | None:
    """The one policy that a folder stands for, where it is not a folder of checkpoints."""
    if format_of_folder(folder):
        return folder
    return folder / CHECKPOINT if (folder / CHECKPOINT).is_file() else agent_in_folder(folder)


def find_policy(policy: object, settings: Settings) -> PolicySource:
    if isinstance(policy, PolicySource):
        return policy
    if isinstance(policy, ModelFile):
        return policy.source(settings)
    args = Portable(dict(settings.policy.policy_args))
    if isinstance(policy := fetched(policy), os.PathLike):
        policy = os.fspath(policy)
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return PolicySource("random", "", Portable(RandomPolicy), args)
    if isinstance(policy, JaxPolicy):
        name = f"<JaxPolicy {getattr(policy.function, '__name__', 'function').strip('<>')}>"
        checksum = usercode.value_key(usercode.checksum(policy.function), weights_digest(policy.weights))
        return _from_code(policy, PolicySource(name, checksum, Portable(policy), args), settings)
    if not isinstance(policy, str):
        return _from_code(
            policy, PolicySource(usercode.name_of(policy), usercode.checksum(policy), Portable(policy), args), settings
        )
    if is_server_address(policy):
        return remote_source(policy, settings.policy.policy_args)
    if policy == TRAINING_POLICY:
        return PolicySource(policy, "", Portable(PpoPolicy), args)
    if usercode.is_reference(policy):
        if policy.startswith("rollcast."):  # its checksum would change with each release, and stop runs from resuming
            return PolicySource(policy, "", policy, args)
        reference = usercode.absolute(policy)
        code = usercode.load(reference)
        file = usercode.load_module(reference.rpartition(":")[0]).__file__
        return _from_code(
            code, PolicySource(reference, usercode.checksum(Path(file)) if file else "", reference, args), settings
        )
    path = Path(os.path.abspath(os.path.expanduser(policy)))
    path = (path.is_dir() and agent_in(path)) or path
    if not path.exists() and path.with_name(f"{path.name}.zip").is_file():  # as Stable-Baselines3 names its files
        path = path.with_name(f"{path.name}.zip")
    if settings.policy.loader or plugins.exists("policies", path.suffix[1:]) or format_of_folder(path):
        return _from_file(path, settings)
    if path.is_file() and torch_file_kind(path):
        return find_policy(load_torch(path), settings)
    added = ", ".join(f".{name}" for name in plugins.names("policies") if name not in plugins.built_in("policies"))
    others = f" Plug-ins add {added}." if added else ""
    raise InputError(
        f"{policy!r} is not a policy that Rollcast can load. Give {FORMS}.{others} For any other file, add --loader."
    )


def _from_file(path: Path, settings: Settings) -> PolicySource:
    """Whatever a plug-in makes of the file, the run knows the policy by that file."""
    if not os.access(path, os.R_OK):
        read_bytes(path)  # which says why not
    if loader := settings.policy.loader:
        load = usercode.resolve(usercode.function(loader, "--loader", "the path of a file"))
        loaded = plugins.loaded_by(load, "--loader", path, path)
    else:
        loaded = plugins.call("policies", format_of_folder(path) or path.suffix[1:], path, path)
    source = find_policy(loaded, replace(settings, policy=replace(settings.policy, loader=None)))
    if isinstance(loaded, ModelFile):
        return source
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    checksums = list(map(usercode.checksum, files))
    return replace(source, name=str(path), checksum=checksums[0] if path.is_file() else usercode.value_key(checksums))


def _from_code(code: object, source: PolicySource, settings: Settings) -> PolicySource:
    if held := held_model(code):
        return _from_model(held, source, settings)
    for name in plugins.built_in("policies"):
        if (adapter := getattr(plugins.load("policies", name, name), "adapter", None)) and (
            found := adapter(code, settings)
        ):
            details = {"deterministic": found[1]["deterministic"]}
            return PolicySource(
                source.name, source.checksum, f"rollcast.policies.formats.{found[0]}", Portable(found[1]), details
            )
    is_module = "torch" in sys.modules and isinstance(code, sys.modules["torch"].nn.Module)
    if is_module and is_called_directly(code):
        options = model_options(settings, "rescale")
        args = Portable({"module": source.code, **options})
        details = {"deterministic": options["deterministic"]}
        return PolicySource(
            source.name, source.checksum, "rollcast.policies.formats.torch_policy:TorchPolicy", args, details
        )
    if isinstance(code, type) and hasattr(code, "load_state_dict") and not hasattr(code, "act"):
        raise InputError(f"{source.name} is a network's class. Build it, load its weights, and give that instance.")
    if isinstance(code, Mapping) and any(map(is_tensor, code.values())):
        raise InputError(
            "The policy is a state dict: it has weights, but lacks the network's class. Build the network, call its "
            "load_state_dict(), and give the network."
        )
    if not has_action_method(code):
        methods = [
            name for name in vars(type(code)) if not name.startswith("_") and callable(getattr(code, name, None))
        ]
        calling = f", such as one that calls its {methods[0]}()" if methods and is_module else ""
        why = ": it has no forward() or act()" if is_module else ""
        raise InputError(
            f"{source.name} is not a policy{why}. Give a function of one "
            f"observation{calling}, or a class with act(observations, context)."
        )
    if settings.policy.deterministic is None:
        return source
    if is_batched(code) and not isinstance(code, type):
        raise InputError(FLAGS_REFUSED)
    return replace(source, details={"deterministic": settings.policy.deterministic})


def _from_model(held: HeldModel, source: PolicySource, settings: Settings) -> PolicySource:
    options = model_options(settings, "deterministic", "statistics")
    agent = agent_of(held.model, settings.policy.policy_args)
    if settings.policy.deterministic is None:
        options["deterministic"] = bool(settings.policy.policy_args.get("deterministic", held.deterministic))
    details = {"deterministic": options["deterministic"], "algorithm": agent.algorithm}
    network = getattr(held.model, "policy", held.model)
    return PolicySource(
        source.name,
        source.checksum if isinstance(source.code, str) else usercode.checksum(network),
        "rollcast.policies.formats.sb3_policy:HeldSb3Policy",
        Portable({"agent": agent, **options}),
        details | {"normalised": bool(agent.statistics)},
    )


def find_agent_policies(settings: Settings) -> dict[str, PolicySource]:
    """By pattern. --policy-arg is not for them, and --stochastic only for those that are model files."""
    found = {}
    for pattern, policy in settings.policy.policy_for.items():
        if is_label(policy):
            raise InputError(
                f"The policy for {pattern} was a Python object, which the folder cannot name. Make a new run with "
                "--policy-for AGENT=file.py:name."
            )
        options = replace(settings.policy, policy_args={}, deterministic=None, loader=None)
        try:
            found[pattern] = find_policy(policy, replace(settings, policy=options))
            # Only loading shows whether it is a model file. If so, it is loaded again with the flag.
            if "deterministic" in found[pattern].details and settings.policy.deterministic is not None:
                options = replace(options, deterministic=settings.policy.deterministic)
                found[pattern] = find_policy(policy, replace(settings, policy=options))
        except InputError as error:
            raise InputError(f"In --policy-for {pattern}: {error}") from None
    return found
