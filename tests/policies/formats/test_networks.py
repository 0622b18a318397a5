import os
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import collect, ledger, rows, run
from processes import wait_until
from toys import Counter, by_step

import rollcast


def network(inputs, outputs, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 8), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(8, outputs)
    )


def save(module, path, rows=None):
    example = (torch.zeros(rows or 2, module[0].in_features),)
    shapes = None if rows else ({0: torch.export.Dim("rows")},)
    if path.endswith(".onnx"):
        torch.onnx.export(module.eval(), example, path, dynamic_shapes=shapes, verbose=False)
    else:
        torch.export.save(torch.export.export(module.eval(), example, dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize(
    ("path", "rows"), [(None, None), ("a.onnx", None), ("a.onnx", 1), ("a.pt2", None), ("a.pt2", 3)]
)
@pytest.mark.slow
def test_each_format_acts_as_its_module(path, rows):
    for env, module in (("CartPole-v1", network(4, 2)), ("Pendulum-v1", network(3, 1))):
        policy = save(module, path, rows) if path else module
        episodes, _ = collect(env, policy, count=3, max_steps=10, envs_per_worker=4, trust_code=True)
        assert len(episodes) == 3
        for episode in episodes:
            outputs = module.eval()(torch.tensor(episode.observations[:-1])).detach().numpy()
            assert episode.actions == pytest.approx(outputs.argmax(1) if env == "CartPole-v1" else outputs, abs=1e-5)


@pytest.mark.parametrize("path", ["a.onnx", "a.pt2"])
@pytest.mark.slow
def test_stochastic_play_repeats_and_bad_files_are_named(path):
    save(network(4, 2), path)
    options = {"episodes": 20, "trust_code": path == "a.pt2"}
    drawn = [ledger(run("CartPole-v1", path, deterministic=False, workers=n, **options)) for n in (0, 1)]
    assert drawn[0] == drawn[1] != ledger(run("CartPole-v1", path, **options))
    with pytest.raises(rollcast.InputError, match="another environment"):
        run("Acrobot-v1", path, **options)
    Path(path).write_bytes(Path(path).read_bytes()[:300])
    with pytest.raises(rollcast.InputError, match="cut off"):
        run("CartPole-v1", path)


@pytest.mark.parametrize("policy", ["steps/1.pt2", "steps", "steps/*.pt2"])
def test_an_export_is_not_loaded_unless_it_is_trusted(policy):
    Path("steps").mkdir()
    os.utime(save(network(4, 2), "steps/1.pt2"), (0, 0))
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        run("CartPole-v1", policy)


@pytest.mark.slow
def test_checkpoints_play_the_same_episodes_and_a_half_written_one_is_waited_for():
    Path("steps").mkdir()
    late = Path(save(network(4, 2, seed=10), "late.pt2")).read_bytes()
    os.utime(save(network(4, 2, seed=2), "steps/2.pt2"), (0, 0))
    Path("steps/10.pt2").write_bytes(late[:500])

    def finish_writing():
        wait_until(lambda: Path("a/monitor.csv").exists() and len(rows("a")) == 12)
        Path("steps/10.pt2").write_bytes(late)

    (writer := threading.Thread(target=finish_writing)).start()
    options = {"episodes": 12, "trust_code": True}
    summary = run("CartPole-v1", "steps", out="a", best=1, **options)
    writer.join()
    assert [(group["name"], group["episodes"]) for group in summary.groups] == [("2.pt2", 12), ("10.pt2", 12)]
    alone = [row[1:] for path in ("steps/2.pt2", "late.pt2") for row in ledger(run("CartPole-v1", path, **options))]
    assert [row[1:] for row in ledger("a")] == alone
    assert {video["shelf"] for video in summary.videos} == {"", "checkpoints/2.pt2", "checkpoints/10.pt2"}
    assert ledger(run("CartPole-v1", ["steps/2.pt2", "late.pt2"], workers=1, **options)) == ledger("a")


class Fixed(torch.nn.Module):
    """Gives the same three scores for every observation, in some form."""

    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, observations):
        return self.form(torch.tensor([0.7, 0.0, 0.3]).repeat(len(observations), 1))


@pytest.mark.parametrize(
    "form",
    [lambda p: p, lambda p: (p + 1e-20).log() + 5, lambda p: torch.distributions.Categorical(p)],
    ids=["probabilities", "logits", "distribution"],
)
def test_scores_are_sampled_by_what_they_mean(form):
    actions = np.concatenate([each.actions for each in collect(Counter, Fixed(form), 200, deterministic=False)[0]])
    assert np.bincount(actions) / len(actions) == pytest.approx([0.7, 0, 0.3], abs=0.03) and 1 not in actions
    assert set(np.concatenate([each.actions for each in collect(Counter, Fixed(form))[0]])) == {0}


KINDS = torch.distributions
CONTINUOUS = {
    "normal": lambda p: KINDS.Independent(KINDS.Normal(p[:, :1], 0.2), 1),
    "squashed": lambda p: KINDS.TransformedDistribution(KINDS.Normal(p[:, :1], 0.2), KINDS.TanhTransform()),
    "multivariate": lambda p: KINDS.MultivariateNormal(p[:, :1], torch.eye(1) * 0.04),
    "beta": lambda p: KINDS.Beta(10 * p[:, :1], 10 * p[:, 2:]),
}


@pytest.mark.parametrize("kind", CONTINUOUS)
def test_continuous_distributions_give_the_samples_that_pytorch_would(kind):
    episodes, _ = collect("Pendulum-v1", Fixed(CONTINUOUS[kind]), 16, deterministic=False)
    found = np.concatenate([episode.actions for episode in episodes])
    torch.manual_seed(0)
    expected = Fixed(CONTINUOUS[kind])(torch.zeros(20_000)).sample().numpy()
    assert np.quantile(found, [0.1, 0.5, 0.9]) == pytest.approx(np.quantile(expected, [0.1, 0.5, 0.9]), abs=0.02)


@pytest.mark.parametrize("path", [None, "a.onnx", "a.pt2"])
@pytest.mark.slow
def test_a_tanh_that_cannot_reach_the_bounds_is_refused_until_rescale_is_given(path):
    def played(module, **options):
        policy = save(module, path) if path else module
        (episode,), _ = collect("Pendulum-v1", policy, 1, max_steps=5, trust_code=True, **options)
        return episode.actions, module.eval()(torch.tensor(episode.observations[:-1])).detach().numpy()

    played(network(3, 1))
    squashed = network(3, 1).append(torch.nn.Tanh())
    actions, outputs = played(squashed, policy_args={"rescale": True})
    assert actions == pytest.approx(2 * outputs, abs=1e-5)
    with pytest.raises(rollcast.InputError, match=r"rescale=true.*rescale=false"):
        played(squashed)
    actions, outputs = played(squashed, policy_args={"rescale": False})
    assert actions == pytest.approx(outputs, abs=1e-5)


def test_torchscript_needs_trust_and_a_state_dict_is_told_what_it_lacks():
    module = network(4, 2).eval()
    torch.jit.script(module).save("script.pt")
    torch.save(module, "whole.pt")
    for name in ("script.pt", "whole.pt"):
        with pytest.raises(rollcast.InputError, match="--trust-code"):
            run("CartPole-v1", name)
        assert ledger(run("CartPole-v1", name, episodes=9, trust_code=True)) == ledger(
            run("CartPole-v1", module, episodes=9)
        )
    for name in ("weights.pth", "ppo.cleanrl_model"):
        torch.save(module.state_dict(), name)
        with pytest.raises(rollcast.InputError, match=r"state dict \(0.weight, 0.bias, .*lacks the network's class"):
            run("CartPole-v1", name)


class CriticFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)

    def forward(self, observations):
        return self.critic(observations), self.actor(observations)


def test_a_value_is_never_played_as_the_action():
    class Unnamed(CriticFirst):
        def forward(self, observations):
            return observations[:, :1] * 9, torch.distributions.Normal(self.actor(observations), 1)

    module, options = CriticFirst(), {"episodes": 2, "max_steps": 9}
    assert ledger(run("Pendulum-v1", module, **options)) == ledger(run("Pendulum-v1", module.actor, **options))
    with pytest.raises(rollcast.InputError, match="may be an action or a value"):
        run("Pendulum-v1", Unnamed(), **options)


class MemoryForOne(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(1, 3))

    def forward(self, observations):
        self.steps.add_(torch.ones_like(observations))
        return ((self.steps[:, 0] - 1) % 3).long()


def test_torchscript_that_keeps_memory_for_a_batch_of_one_plays():
    torch.jit.script(MemoryForOne()).save("script.pt")
    assert ledger(run(Counter, "script.pt", episodes=40, trust_code=True)) == ledger(run(Counter, by_step, episodes=40))


@pytest.mark.parametrize("form", ["traced", "exported", "dict"])
def test_a_value_is_passed_over_in_files_and_in_dicts(form):
    class AsDict(CriticFirst):
        def forward(self, observations):
            return dict(zip(("estimate", "mean"), super().forward(observations), strict=True))

    module, example = AsDict() if form == "dict" else CriticFirst(), (torch.zeros(1, 3),)
    if form == "traced":
        torch.jit.trace(module, example).save(policy := "a.pt")
    elif form == "exported":
        torch.export.save(torch.export.export(module, example), policy := "a.pt2")
    else:
        policy = module
    options = {"episodes": 2, "max_steps": 9, "envs_per_worker": 1}
    found = run("Pendulum-v1", policy, trust_code=True, **options)
    assert ledger(found) == ledger(run("Pendulum-v1", module.actor, **options))


def test_a_sigmoid_that_fits_the_bounds_is_not_taken_for_a_tanh():
    def env():
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), 0, 1)

    module = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Sigmoid())
    (episode,), _ = collect(env, module, 1, max_steps=5)
    assert episode.actions == pytest.approx(module(torch.tensor(episode.observations[:-1])).detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("softmax", [torch.nn.Softmax, torch.nn.LogSoftmax])
def test_a_softmax_over_the_batch_is_refused(softmax):
    with pytest.raises(rollcast.InputError, match="dim=-1"):
        run("CartPole-v1", network(4, 2).append(softmax(dim=0)), episodes=2)
    plain = run("CartPole-v1", network(4, 2), episodes=2)
    assert ledger(run("CartPole-v1", network(4, 2).append(softmax(dim=-1)), episodes=2)) == ledger(plain)
