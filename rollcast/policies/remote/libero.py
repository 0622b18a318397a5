"""LIBERO's observation, as the clients of openpi and of vla-eval send it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast.data.layout import MisfitError
from rollcast.media.frames import padded
from rollcast.policies.remote.dialects import wanted_by

OPENPI_SIDE = 224


def openpi(observation: Mapping[str, Any], case: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "observation/image": padded(observation["agentview"], OPENPI_SIDE, OPENPI_SIDE),
        "observation/wrist_image": padded(observation["wrist"], OPENPI_SIDE, OPENPI_SIDE),
        "observation/state": observation["state"],
        "prompt": case["prompt"],
    }


def vla_eval(
    observation: Mapping[str, object], case: Mapping[str, object], metadata: Mapping[str, object]
) -> dict[str, Any]:
    """Its servers take images by position, so the wrist's goes only to one that asks for it."""
    wanted = wanted_by(metadata)
    if wanted.params.get("absolute_action"):
        raise MisfitError(
            "The server gives absolute poses, and the protocol's actions are changes of pose. Serve a policy that "
            "gives those, or convert them in a --wrapper and build the request with --policy-arg request=file.py:name."
        )
    cameras = ("agentview", "wrist") if wanted.images > 1 else ("agentview",)
    request = {"images": {name: observation[name] for name in cameras}, "task_description": case["prompt"]}
    if wanted.state:
        state = np.array(observation["state"])
        if (angle := np.linalg.norm(state[3:6])) > np.pi and not wanted.params.get("quat_no_antipodal"):
            state[3:6] *= 1 - 2 * np.pi / angle  # the same turn, the short way round
        state[3:6] = state[3:6].astype(np.float32)
        request["states"] = state
    return request
