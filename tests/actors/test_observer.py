"""--observe, with local policies that return chunks."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import TOYS, collect, ledger, rows, run
from toys import Counter, colour_for

import rollcast


def by_colour(observation):
    """Four actions that depend on the pixels."""
    return rollcast.Chunk((int(observation["eye"][0, 0].sum()) // 10 + np.arange(4)) % 3)


def expected_return(seed, length):
    actions = [(sum(colour_for(seed, step - step % 4)) // 10 + step % 4) % 3 for step in range(length)]
    return sum(seed % 1009 / 1009 + action / 8 for action in actions)


class Batched:
    def __init__(self, observation_space, action_space):
        assert list(observation_space) == ["observation", "eye"] and observation_space["eye"].shape == (32, 48, 3)

    def act(self, observations, context):
        return rollcast.Chunk((observations["eye"][:, 0, 0].sum(1, dtype=int)[:, None] // 10 + np.arange(4)) % 3)


@pytest.mark.parametrize("python", [None, sys.executable], ids=["here", "there"])
@pytest.mark.parametrize("policy", [by_colour, Batched])
def test_the_policy_plays_as_if_every_step_were_rendered(policy, python):
    summary = run(f"{TOYS}:Counter", policy, observe="eye=render", python=python, episodes=40, envs_per_worker=3)
    for row in rows(summary):
        assert row["return"] == pytest.approx(expected_return(row["seed"], row["length"]))
        assert row["requests"] == -(-row["length"] // 4) and row["latency"] > 0
    assert summary.warnings == [] and summary.time_shares["cameras"] > 0


def test_a_frame_is_rendered_only_where_the_policy_is_asked():
    class Counting(Counter):
        renders = 0

        def reset(self, **keywords):
            self.renders = 0
            return super().reset(**keywords)

        def render(self):
            self.renders += 1
            return super().render()

        def info(self):
            return {"renders": self.renders}

    summary = run(Counting, by_colour, observe={"eye": "render"}, env_args={"length": 21}, record=["renders"])
    assert {row["info"]["renders"] for row in rows(summary)} == {6}


def test_where_leaving_frames_out_would_change_them_every_step_is_rendered(caplog):
    class Fading(Counter):
        def reset(self, **keywords):
            self.frames = -1
            return super().reset(**keywords)

        def render(self):
            self.frames += 1
            return np.full((32, 48, 3), colour_for(self.key, self.frames), np.uint8)

    run(Fading, by_colour, observe="eye=render", env_args={"length": 9}, episodes=5, out="a")
    assert [row["return"] for row in rows("a")] == pytest.approx([expected_return(r["seed"], 9) for r in rows("a")])
    assert "rendered at every step" in caplog.text
    arrays = np.load(rollcast.open("a", Fading).export("npz", workers=0) / "episode-0.npz")
    assert arrays["observations/eye"][:, 0, 0, 2].tolist() == list(range(0, 100, 10))


NOISY = """
import numpy as np
from toys import Counter

class Noisy(Counter):
    def __init__(self, source, render_mode=None):
        super().__init__(render_mode, length=9)
        self.source = source

    def reset(self, seed=None, options=None):
        self.camera = np.random.default_rng(seed)
        if self.source == "global":
            np.random.seed(seed)
        return super().reset(seed=seed)

    def render(self):
        generator = {"camera": self.camera, "np_random": self.np_random, "global": np.random}[self.source]
        return (255 * generator.random((8, 8, 3))).astype(np.uint8)
"""


@pytest.mark.parametrize("python", [None, sys.executable], ids=["here", "there"])
@pytest.mark.parametrize("source", ["camera", "np_random", "global"])
def test_a_cameras_noise_is_that_of_a_plain_loop(source, python):
    Path("noisy.py").write_text(f"import sys\nsys.path.append({str(Path(TOYS).parent)!r})\n{NOISY}")
    options = {"env_args": {"source": source}, "python": python, "episodes": 6, "envs_per_worker": 2, "best": 1}
    summary = run("noisy.py:Noisy", by_colour, observe="eye=render", **options)
    env, stored = runpy.run_path("noisy.py")["Noisy"](source), rollcast.open(summary.folder)
    exported = stored.export("npz", workers=0)
    for row in rows(summary):
        env.reset(seed=row["seed"])
        images, total = [], 0
        for step in range(9):
            images.append(env.render())
            total += env.step(by_colour({"eye": images[step - step % 4]}).actions[step % 4])[1]
        assert row["return"] == pytest.approx(total)
        assert np.array_equal(np.load(exported / f"episode-{row['episode']}.npz")["observations/eye"][:9], images)
    assert summary.videos and not summary.missing_videos


@pytest.mark.slow
def test_mujoco_cameras_give_the_pixels_and_episodes_of_a_plain_loop_that_renders_every_step(needs):
    needs("gl")

    def policy(observation):
        return rollcast.Chunk(np.full((5, 3), observation["side"].mean() % 1 - 0.5, np.float32))

    arguments = {"width": 48, "height": 48}
    summary = run("Hopper-v5", policy, observe="side=camera:track", env_args=arguments, episodes=3, max_steps=12)
    env = gym.make("Hopper-v5", render_mode="rgb_array", camera_name="track", **arguments)
    for row in rows(summary):
        env.reset(seed=row["seed"])
        total = 0
        for step in range(row["length"]):
            image = env.render()
            if step % 5 == 0:
                chunk = policy({"side": image}).actions
            total += env.step(chunk[step % 5])[1]
        assert total == pytest.approx(row["return"], rel=1e-12)
    env.close()


@pytest.mark.parametrize(
    ("edits", "edit"),
    [
        (",flip", lambda image: image[::-1]),
        (",flip=horizontal", lambda image: image[:, ::-1]),
        (",rotate=90", lambda image: image[::-1].transpose(1, 0, 2)),
        (",rotate=180,size=4x2", lambda image: image[::-2, ::-2]),
    ],
)
def test_a_source_can_be_flipped_rotated_and_resized(edits, edit):
    image, seen = (np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10).repeat(2, 0).repeat(2, 1), []

    class Still(Counter):
        def render(self):
            return image

    run(Still, lambda observation: seen.append(observation["eye"]) or 0, observe=f"eye=render{edits}", episodes=1)
    assert np.array_equal(seen[-1], edit(image))


def test_latency_repeats_at_any_width_and_changes_the_episodes():
    def policy(observation):
        return rollcast.Chunk([int(observation[2]) % 3] * 4)

    episodes, rollout = collect(Counter, policy, count=12, latency=2, env_args={"length": 12}, envs_per_worker=5)
    assert {tuple(episode.actions) for episode in episodes} == {(0, 0, 0, 0, 2, 2, 2, 2, 0, 0, 0, 0)}
    options = {"episodes": 12, "env_args": {"length": 12}, "envs_per_worker": 1}
    assert ledger(rollout.folder) == ledger(run(Counter, policy, latency=2, **options))
    assert ledger(rollout.folder) != ledger(run(Counter, policy, **options))


def test_one_rows_error_does_not_call_its_neighbours_twice():
    class Stepping:
        def reset(self):
            self.calls = 0

        def __call__(self, observation):
            assert observation[2] == self.calls, "called twice"
            if observation[:2].tolist() == [0, 2] and self.calls == 1:
                raise ValueError("broken")
            self.calls += 1
            return 0

    summary = run(Counter, Stepping(), cases=[{"seed": 0, "episodes": 4}], env_args={"length": 4})
    assert [row["episode"] for row in rows(summary) if row["error"]] == [2]


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        ("render", "NAME=SOURCE"),
        (["a=render", "a=render"], "twice"),
        ("a=camera:top", "is for MuJoCo"),
        ("a=render,rotate=45", "rotate=90, 180 or 270"),
        ("a=obs:/eye", "no image at"),
        ("observation=render", "another name"),
    ],
)
def test_bad_input_is_named(observe, message):
    with pytest.raises(rollcast.InputError, match=message):
        run(Counter, observe=observe)


def test_an_image_that_shows_the_last_action_does_not_depend_on_the_slots_last_episode():
    class DrawsItsAction(Counter):
        last = 0

        def step(self, action):
            self.last = action + 1
            return super().step(action)

        def render(self):
            return np.full((32, 32, 3), 80 * self.last, np.uint8)

    def policy(observation):
        return int(observation["eye"][0, 0, 0]) // 80 % 3

    for episode in collect(DrawsItsAction, policy, observe="eye=render", envs_per_worker=2)[0]:
        assert episode.actions.tolist() == [step % 3 for step in range(episode.length)]


@pytest.mark.parametrize("shape", [(256, 256), (90, 161), (50, 21)])
def test_padding_gives_the_pixels_of_openpis_client(shape):
    from openpi_client.image_tools import resize_with_pad

    image, seen = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8), []

    class Noisy(Counter):
        def render(self):
            return image

    def policy(observation):
        seen.append(observation["image"])
        return 0

    run(Noisy, policy, episodes=1, observe={"image": "render,rotate=180,pad=224x200"})
    assert np.array_equal(seen[-1], resize_with_pad(np.ascontiguousarray(image[::-1, ::-1]), 200, 224))
