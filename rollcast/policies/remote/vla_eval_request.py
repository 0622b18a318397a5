"""The request that vla-eval's ready servers read. They take images by position, and put zeros for what is missing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.core.actions import MisfitError

# The parts of an observation that are a robot's state, in the order of preference.
STATE_NAMES = ("states", "state", "observation", "agent_pos", "robot0_proprio-state", "proprio")
OWN_REQUEST = "or build the request yourself with --policy-arg request=file.py:name"


def vla_eval_request(
    hello: Any, observation: Any, case: Mapping[str, Any], first_images: Sequence[str]
) -> dict[str, Any]:
    """Raises MisfitError if it lacks something that the server's hello asks for."""
    parts = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
    images = {name: parts[name] for name in first_images} | dict(_images(parts))
    request = {name: part for name, part in parts.items() if not _holds_only_images(part)}
    if images:
        request["images"] = images
    state = next(
        (
            parts[name]
            for name in STATE_NAMES
            if isinstance(parts.get(name), np.ndarray | np.generic) and name not in images
        ),
        None,
    )
    if state is not None:
        request.setdefault("state", state)
    if case.get("prompt") not in (None, ""):
        request["task_description"] = case["prompt"]
    if lacking := list(_lacking(hello, request, state)):
        raise MisfitError(f"The server asks for {'; and for '.join(lacking)}; {OWN_REQUEST}.")
    return request


def _lacking(hello: Any, request: Mapping[str, Any], state: Any) -> Iterator[str]:
    spec, params = (
        hello.get(key) or {} if isinstance(hello, Mapping) else {} for key in ("observation_spec", "observation_params")
    )
    wanted_images = sum(each.get("name") == "image" for each in spec.values())
    wanted_images, images = max(wanted_images, 2 * bool(params.get("send_wrist_image"))), request.get("images", {})
    if len(images) < wanted_images:
        yield f"{wanted_images} image(s), and the observation has {len(images)}: add each with --observe NAME=SOURCE"
    if "state" in spec or params.get("send_state"):
        size = spec.get("state", {}).get("dims")
        if state is None:
            yield f"a state, and the observation has no part named {' or '.join(STATE_NAMES)}: add one with a wrapper"
        elif size and np.size(state) != size:
            form = spec["state"].get("format")
            yield f"a state of {size} numbers ({form}), not {np.size(state)}: convert it in a wrapper"
    if "language" in spec and "task_description" not in request:
        yield "a prompt: give --cases with a column prompt"


def _images(parts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Also those in nested dicts. They keep their own names where those are unique."""
    found = list(_nested_images(parts, ()))
    names = [path[-1] for path, _ in found]
    return ((path[-1] if names.count(path[-1]) == 1 else "/".join(path), image) for path, image in found)


def _nested_images(parts: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, part in parts.items():
        if isinstance(part, Mapping):
            yield from _nested_images(part, (*path, name))
        elif _is_image(part):
            yield (*path, name), part


def _holds_only_images(part: Any) -> bool:
    return all(map(_holds_only_images, part.values())) if isinstance(part, Mapping) and part else _is_image(part)


def _is_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (1, 3, 4)
