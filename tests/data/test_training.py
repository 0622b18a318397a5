import pytest

from rollcast.data.training import SavedTraining, find_task, read_training


@pytest.mark.parametrize(
    ("path", "in_file", "expected"),
    [
        ("ppo/CartPole-v1/seed_03/model.zip", (None, None), ("ppo/model", "3", None)),
        ("ppo/CartPole-v1_2", (7, 500), ("ppo", "2", 500)),
        ("cartpole/sac/4/actor.onnx", (None, None), ("sac/actor", "4", None)),
        ("ppo/seed0/rl_model_5000_steps.zip", (0, 5008), ("ppo/rl_model", "0", 5008)),
        ("ppo_CartPole-v0_seed=1_step_1.5M.onnx", (None, None), ("ppo", "1", 1_500_000)),
        ("run-2/global_step_300/policy.pt2", (None, None), ("policy", "2", 300)),
        ("ppo_5/4096.zip", (5, 4096), ("ppo", "5", 4096)),
        ("ppo/ckpt_0.zip", (None, 0), ("ppo/ckpt", None, 0)),
        ("algo=A2C,env=CartPole-v1,seed=2/m.zip", (None, None), ("algo=A2C/m", "2", None)),
        ("cartpole_pretrained/cartpole/ppo_cartpole.zip", (None, None), ("cartpole_pretrained/ppo", None, None)),
        # Hyperparameters are no seeds or steps.
        ("n_steps_2048/batch_32/lr_0.1/a.onnx", (1, None), ("n_steps_2048/batch_32/lr_0.1/a", "1", None)),
        ("layers/2/dqn_3_step.onnx", (9, None), ("layers/2/dqn_3_step", "9", None)),
        ("toys.py:always_0", (None, None), ("toys.py:always_0", None, None)),
    ],
)
def test_a_path_gives_the_algorithm_the_seed_and_the_steps(path, in_file, expected):
    found = read_training(path, "CartPole-v1", SavedTraining(*in_file), in_folder=True)
    assert (found.algorithm, found.seed, found.steps) == expected


@pytest.mark.parametrize(
    ("path", "task"),
    [
        ("a/MountainCarContinuous-v0_1", "MountainCarContinuous-v0"),
        ("a/mountaincar/1.zip", "MountainCar-v0"),
        ("a/pick-place-v3.zip", "pick-place-v3"),
        ("a/Hopper-v4/x.zip", "Hopper-v4"),
        ("hopper_pretrained/place-v3/x.zip", "place-v3"),
        ("a/replace/1/x.zip", None),
    ],
)
def test_a_path_names_its_task_as_a_whole_word(path, task):
    names = ["MountainCar-v0", "MountainCarContinuous-v0", "place-v3", "pick-place-v3", "Hopper-v5", "Hopper-v4", "1"]
    assert (find_task(path, names) or [None])[0] == task
