"""A few numbers of an environment's first state and images, by which a suite knows its simulator."""

import contextlib
from typing import TypedDict

import numpy as np

from rollcast.actors.observer import Observer
from rollcast.actors.replay import isolated
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.errors import InputError, RollcastError, explain
from rollcast.media.frames import resized

SEED, IMAGE_SIDE, DECIMALS = 0, 4, 6


class Start(TypedDict):
    """Of a case's first episode. Suites store these, so how they are taken must not change."""

    state: list[float]
    images: list[float]  # means over parts of them, from 0 to 255


def measure_start(spec: GroupSpec) -> Start:
    try:
        with contextlib.closing(open_batch(spec.narrowed(1))) as batch:
            return isolated(_first_start, batch)
    except RollcastError:
        raise
    except Exception as error:
        raise InputError(f"{spec.group.env} could not be reset:\n{explain(error)}") from None


def _first_start(batch: EnvBatch) -> Start:
    batch.reset(0, SEED, 0)
    layout = batch.observation_layout
    numbers = layout.fingerprints(batch.observations[:1], weighted=True)[0].astype(float)
    state = [*numbers[~layout.camera_places], *np.ravel(batch.infos[0].get("start_state", []))]
    small = (resized(image, IMAGE_SIDE, IMAGE_SIDE).ravel() for image in Observer(batch).images(0).values())
    images = np.concatenate([numbers[layout.camera_places], *small])
    return {"state": np.round(state, DECIMALS).tolist(), "images": images.round(1).tolist()}
