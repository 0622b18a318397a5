"""Meta-World's push task, with and without images. Rollcast's other interpreter loads this file too."""

import gymnasium as gym
import metaworld
import numpy as np

SIDE, CAMERAS = 224, ("corner", "topview")


def states(render_mode=None, steps=150):
    """`metaworld` registers the id when it is imported."""
    assert metaworld
    options = {"env_name": "push-v3", "seed": 0, "width": SIDE, "height": SIDE, "disable_env_checker": True}
    return gym.make("Meta-World/MT1", render_mode=render_mode, max_episode_steps=steps, **options)


def draw(env, camera):
    renderer = env.unwrapped.mujoco_renderer
    renderer.camera_id = renderer.model.camera(camera).id
    return renderer.render("rgb_array")


class WithImages(gym.ObservationWrapper):
    def __init__(self, env, cameras, renders):
        super().__init__(env)
        self.cameras, self.renders = cameras, renders
        self.still = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        images = {name: gym.spaces.Box(0, 255, self.still.shape, np.uint8) for name in cameras}
        self.observation_space = gym.spaces.Dict(observation=env.observation_space, **images)

    def observation(self, observation):
        images = {name: draw(self.env, name) if self.renders else self.still for name in self.cameras}
        return {"observation": observation, **images}


def rendered_images(steps=5):
    return WithImages(states("rgb_array", steps), CAMERAS[:1], renders=True)


def free_images():
    """As if rendering took no time, which leaves only the cost of moving the images."""
    return WithImages(states(), CAMERAS[:1], renders=False)


def two_cameras(steps):
    return WithImages(states("rgb_array", steps), CAMERAS, renders=True)
