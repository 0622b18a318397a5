"""Functions and objects that take one observation: their state, and the forms of their actions."""

import collections
import dataclasses
import functools
import itertools
import random
import runpy
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import cli, collect, ledger, rows, run
from servers import served
from toys import Counter, by_step

import rollcast
from rollcast.policies.copying import Copier
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.remote.batcher import ActionRequest, Batcher


class Controller:
    previous = 0.0

    def __init__(self):
        self.resets, self.lock = 0, threading.Lock()

    def reset(self):
        self.previous, self.resets = 0.0, self.resets + 1

    def __call__(self, observation):
        rate, self.previous = observation[2] - self.previous, observation[2]
        return int(observation[2] + 20 * rate > 0)


def test_a_controller_with_state_scores_as_in_a_plain_loop_and_stays_unchanged():
    controller, env = Controller(), gym.make("CartPole-v1")
    summary = run("CartPole-v1", controller, episodes=20)
    assert vars(controller).keys() == {"resets", "lock"} and controller.resets == 0
    assert summary["return"]["mean"] == 500 and {row["slot"] for row in rows(summary)} == set(range(16))
    for episode in collect("CartPole-v1", controller, count=3)[0]:
        controller.reset()
        assert episode.actions.tolist() == list(map(controller, episode.observations[:-1]))
        assert (env.reset(seed=episode.seed)[0] == episode.observations[0]).all()


class Queue:
    """Plans three actions at a time, and has no reset(). It plays as `by_step` only if each episode starts afresh."""

    def __init__(self):
        self.plan = collections.deque()

    def act(self, state):
        self.plan.extend([] if self.plan else [0, 1, 2])
        return self.plan.popleft()


class NeedsReset:
    def reset(self):
        self.step = -1

    def get_action(self, observation):
        self.step += 1
        return self.step % 3


class LargeState:
    def __init__(self):
        self.history = np.zeros(100_000)

    def __call__(self, observation):
        if observation[2] >= 1:  # not yet at the first step
            self.history[0] += 1
        return int(self.history[0]) % 3


class RecurrentModule(torch.nn.Module):
    steps = None

    def forward(self, observations):
        self.steps = torch.zeros(len(observations)) if self.steps is None else self.steps + 1
        return (self.steps % 3).long()


STATEFUL = {
    "act": Queue(),
    "class": Queue,
    "method": Queue().act,
    "partial": functools.partial(Queue.act, Queue()),
    "get_action": NeedsReset(),
    "large state": LargeState(),
    "module": RecurrentModule(),
}


@pytest.mark.parametrize(("form", "workers"), [*((form, 0) for form in STATEFUL), ("method", 2), ("partial", 2)])
def test_each_episode_has_its_own_state(form, workers, caplog):
    summary = run(Counter, STATEFUL[form], episodes=60, workers=workers)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=60)) and caplog.text == ""


def test_a_served_function_keeps_each_clients_state_apart():
    summary = run(Counter, Queue(), episodes=40, shared_inference=True)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=40))


def test_weights_are_shared_and_a_model_is_loaded_once():
    addresses, loads = set(), []

    class Heavy:
        def __init__(self):
            self.table, self.network, self.model = np.zeros(100_000), torch.nn.Linear(2, 2), None

        def __call__(self, observation):
            if self.model is None:
                self.model = loads.append(1) or torch.nn.Linear(2, 2)
            addresses.add((self.table.ctypes.data, self.network.weight.data_ptr(), self.model.weight.data_ptr()))
            return 0

    run(Counter, policy := Heavy(), episodes=40)
    assert len(addresses) == 1 and len(loads) <= 1 and policy.model is None and policy.table.flags.writeable


def in_a_closure():
    previous = [0.0]

    def policy(observation):
        rate, previous[0] = observation[2] - previous[0], observation[2]
        return int(observation[2] + 20 * rate > 0)

    return policy


PREVIOUS = 0.0


def in_a_global(observation):
    global PREVIOUS
    rate, PREVIOUS = observation[2] - PREVIOUS, observation[2]
    return int(observation[2] + 20 * rate > 0)


class InTheClass:
    previous = [0.0]

    def __call__(self, observation):
        rate, self.previous[0] = observation[2] - self.previous[0], observation[2]
        return int(observation[2] + 20 * rate > 0)


@pytest.mark.parametrize("policy", [in_a_closure(), in_a_global, InTheClass()], ids=["closure", "global", "class"])
def test_state_that_cannot_be_copied_gets_one_slot(policy, caplog):
    summary = run("CartPole-v1", policy, episodes=8, envs_per_worker=4, out="a")
    assert summary["return"]["mean"] > 450 and {row["slot"] for row in rows(summary)} == {0}
    assert caplog.text.count("each worker plays one episode at a time") == 1
    assert run("CartPole-v1", policy, episodes=9, envs_per_worker=4, out="a", resume=True).episodes == 9


def test_a_counter_that_changes_no_action_keeps_all_slots_and_counts_only_the_run(caplog):
    calls = []
    summary = run(Counter, lambda observation: calls.append(1) or 0, episodes=32)
    assert (len(calls), len({row["slot"] for row in rows(summary)}), caplog.text) == (summary.steps, 16, "")


def test_a_batched_policy_whose_rows_mix_gets_one_slot(caplog):
    class OneClock:
        def act(self, observations, context):
            self.step = 0 if context.first.any() else self.step + 1
            return np.full(len(observations), self.step % 3)

    assert ledger(run(Counter, OneClock(), episodes=40)) == ledger(run(Counter, by_step, episodes=40))
    assert "depends on the other rows" in caplog.text


RNG, SPACE = np.random.default_rng(0), gym.spaces.Discrete(2)


class Dithering:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, observation):
        return self.rng.integers(2)


SAMPLING = {
    "np.random": lambda observation: np.random.randint(2),
    "random": lambda observation: random.randint(0, 1),
    "torch": lambda observation: torch.distributions.Categorical(torch.ones(2)).sample(),
    "a global": lambda observation: RNG.integers(2),
    "a space": lambda observation: SPACE.sample(),
    "its own": Dithering(),
    "seldom": lambda observation: np.random.randint(2) if abs(observation[0]) > 0.3 else int(observation[2] > -0.01),
}


@pytest.mark.parametrize("source", SAMPLING)
@pytest.mark.slow
def test_a_function_that_samples_repeats_at_any_number_of_workers(source, caplog):
    summary = run("CartPole-v1", SAMPLING[source], episodes=48)
    assert ledger(run("CartPole-v1", SAMPLING[source], episodes=48, workers=2, envs_per_worker=5)) == ledger(summary)
    stored = rollcast.open(summary.folder)
    assert len({stored.episode(number).actions[-9:].tobytes() for number in range(16)}) > 4
    assert caplog.text == ""


@pytest.mark.slow
def test_a_batched_policy_that_samples_globally_says_so_once_and_its_advice_works(caplog):
    class Noisy:
        def act(self, observations, context):
            return np.random.randint(2, size=len(observations))

    run("CartPole-v1", Noisy(), workers=2, cases=[{"max_steps": 50}, {"max_steps": 60}], episodes=20)
    assert caplog.text.count("draws on np.random for a whole batch at once") == 1
    first, second = (ledger(run("CartPole-v1", Noisy(), episodes=20, envs_per_worker=1, workers=n)) for n in (0, 2))
    assert first == second


LAYER = torch.nn.Linear(1, 1)
FORMS = {
    "needs grad": lambda action: LAYER.bias - LAYER.bias.item() + torch.tensor(action),
    "batch of one": lambda action: np.array([action]),
    "with no state": lambda action: (np.array(action), None),
    "with a value": lambda action: (torch.tensor(action), torch.tensor(-0.3), torch.tensor(2.0)),
    "a tuple of numbers": tuple,
    "a distribution": lambda action: torch.distributions.Normal(torch.tensor(action), 1.0),
}


@pytest.mark.parametrize("form", FORMS)
def test_natural_forms_of_an_action(form):
    (episode,), _ = collect("LunarLanderContinuous-v3", lambda _: FORMS[form]([0.25, -0.5]), count=1, max_steps=3)
    assert episode.actions.tolist() == [[0.25, -0.5]] * 3


@pytest.mark.slow
def test_a_returned_distribution_is_sampled_when_asked():
    def policy(observation):
        return torch.distributions.Categorical(torch.tensor([0.2, 0.1, 0.7]))

    assert set(np.concatenate([episode.actions for episode in collect(Counter, policy)[0]])) == {2}
    episodes, rollout = collect(Counter, policy, count=200, deterministic=False)
    actions = np.concatenate([episode.actions for episode in episodes])
    assert np.bincount(actions) / len(actions) == pytest.approx([0.2, 0.1, 0.7], abs=0.03)
    assert ledger(run(Counter, policy, episodes=200, deterministic=False, workers=2)) == ledger(rollout.folder)
    with pytest.raises(rollcast.InputError, match="are for model files"):
        run(Counter, by_step, deterministic=False)


class Masked:
    def act(self, observations, context):
        return [
            info["action_mask"].argmax() if active else 0
            for info, active in zip(context.infos, context.active, strict=True)
        ]


@pytest.mark.parametrize("policy", [lambda observation, info: info["action_mask"].argmax(), Masked()])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_mask_is_read_from_the_latest_info(policy, mode):
    class Rules(Counter):
        def info(self):
            return {"action_mask": np.arange(3) == (self.key + self.t) % 3}

        def reset(self, **keywords):
            return super().reset(**keywords)[0], self.info()

    env = (lambda num_envs: gym.vector.SyncVectorEnv([Rules] * num_envs, autoreset_mode=mode)) if mode else Rules
    episodes, _ = collect(env, policy, envs_per_worker=4)
    assert len(episodes) == 20
    for episode in episodes:
        key = int(episode.observations[0, 0]) << 16 | int(episode.observations[0, 1])
        assert episode.actions.tolist() == [(key + step) % 3 for step in range(episode.length)]


def test_an_act_that_needs_two_arguments_is_batched_and_its_failure_names_the_fix():
    class Epsilon:
        def act(self, state, eps):
            return int(eps > 0.5)

    with pytest.raises(rollcast.InputError, match=r"`eps` got the context.*give the method itself"):
        run("CartPole-v1", Epsilon())
    assert set(collect("CartPole-v1", Epsilon().act, count=1, policy_args={"eps": 1})[0][0].actions) == {1}


@pytest.mark.parametrize("is_built", [True, False])
def test_an_optional_second_parameter_of_act_keeps_its_default(is_built):
    class Explorer:
        def __init__(self, table=(0, 1, 2)):
            self.table = table

        def act(self, state, noise=None):
            return np.take(self.table, np.int64(state[..., 2]) % 3) * (noise is None)

    summary = run(Counter, Explorer() if is_built else Explorer, episodes=20)
    assert ledger(summary) == ledger(run(Counter, Explorer().act, episodes=20))
    assert summary.warnings == []


def test_a_dropped_recurrent_state_is_refused():
    with pytest.raises(rollcast.InputError, match="never gets that state back"):
        run("CartPole-v1", lambda observation: (np.array(0), (np.zeros(3), np.zeros(3))))


@pytest.mark.parametrize("from_step", [0, 5, 18])
def test_a_continuous_policy_on_a_discrete_space_is_bad_input(from_step):
    with pytest.raises(rollcast.InputError, match="is not a whole number"):
        run(Counter, lambda observation: 0.5 if observation[2] >= from_step else 1.0, episodes=30, out="a")
    assert not Path("a").exists() or rows("a") == []
    assert run(Counter, lambda observation: 1.0, episodes=3).errors == 0


def test_extras_keep_their_values_when_a_later_one_needs_a_wider_type():
    class Widening:
        def act(self, observations, context):
            later, rows = observations[:, 2].max() > 0, len(observations)
            return rollcast.Decision(
                [0] * rows, {"value": [0.75 if later else 0] * rows, "mode": ["retreat" if later else "go"] * rows}
            )

    options = {"workers": 0, "best": 0, "envs_per_worker": 1, "env_args": {"length": 3}}
    for shared in (False, True):
        (episode,), _ = collect(Counter, Widening(), count=1, shared_inference=shared, **options)
        assert episode.extras["value"].tolist() == [0, 0.75, 0.75]
        assert episode.extras["mode"].tolist() == ["go", "retreat", "retreat"]
    buffer = rollcast.ReplayBuffer(3)
    with rollcast.Rollout(Counter, Widening(), **options) as rollout:
        for fragment in rollout.fragments(1, 1, count=3):
            buffer.add(fragment)
    assert buffer.sample(1, 3).extras["value"].tolist() == [[0, 0.75, 0.75]]


def test_weights_reach_neither_the_next_individual_nor_the_callers_object():
    class Constant:
        def __init__(self):
            self.action = np.zeros(1, int)

        def set_weights(self, weights):
            self.action[:] = weights

        def act(self, observations, context):
            return self.action.repeat(len(observations))

    individuals = [rollcast.Individual(), rollcast.Individual(np.array([2])), rollcast.Individual()]
    with rollcast.Rollout(Counter, policy := Constant(), workers=0, best=0) as rollout:
        played = {episode.individual: episode.actions[0] for episode in rollout.generation(individuals, 1)}
    assert (played, policy.action[0]) == ({0: 0, 1: 2, 2: 0}, 0)


def test_the_summary_names_the_policy_and_a_policy_column_that_names_none_is_refused(tmp_path):
    (tmp_path / "cases.csv").write_text("name,policy\neasy,cautious\n")
    arguments = ["run", "CartPole-v1", "--cases=cases.csv", "--episodes=2", "--best=0", "--workers=0"]
    assert "the column policy: 'cautious' is not a policy" in cli(*arguments, status=2).stderr
    assert "Policy   random\n" in cli(*arguments, "--policy=random").stdout


def test_a_served_function_that_changes_a_closure_has_its_own_for_each_client():
    served = run("CartPole-v1", in_a_closure(), episodes=8, max_steps=60, shared_inference=True, workers=1)
    for row in rows(served):
        env, policy, total, done = gym.make("CartPole-v1", max_episode_steps=60), in_a_closure(), 0, False
        observation, _ = env.reset(seed=row["seed"])
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, done = total + reward, terminated or truncated
        assert row["return"] == total


class ScipyCoin:
    def __init__(self):
        self.coin = scipy.stats.bernoulli(0.5)

    def __call__(self, observation):
        return self.coin.rvs()


class LateGenerator:
    rng = None

    def __call__(self, observation):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.integers(2)


class JaxCoin:
    def __init__(self, make_key):
        self.key = make_key(0)

    def __call__(self, observation):
        self.key, key = jax.random.split(self.key)
        return int(jax.random.bernoulli(key))


@pytest.mark.parametrize(
    "make",
    [ScipyCoin, LateGenerator, lambda: JaxCoin(jax.random.key), lambda: JaxCoin(jax.random.PRNGKey)],
    ids=["scipy", "late", "jax", "raw jax"],
)
def test_the_episodes_copies_do_not_draw_the_same_numbers(make, caplog):
    summary = run(Counter, make(), episodes=60, env_args={"length": 3})
    firsts = [rollcast.open(summary.folder).episode(number).actions[0] for number in range(60)]
    assert 0.3 < np.mean(firsts) < 0.7 and caplog.text == ""
    again = run(Counter, make(), episodes=60, env_args={"length": 3}, envs_per_worker=3)
    assert ledger(again) == ledger(summary)


def test_noise_that_was_drawn_beforehand_is_played_in_order(monkeypatch):
    class Prepared:
        def __init__(self):
            self.noise = iter(np.random.default_rng(0).integers(2, size=900).tolist())

        def __call__(self, observation):
            return next(self.noise)

    ticks = itertools.count()  # the probe's clock jumps now and then, as when its process is paused
    clock = SimpleNamespace(perf_counter=lambda: next(ticks) // 41)
    monkeypatch.setattr("rollcast.actors.probes.policy.time", clock)
    episodes, rollout = collect(Counter, Prepared(), count=5)
    actions = np.concatenate([episode.actions for episode in episodes]).tolist()
    assert actions == list(Prepared().noise)[: len(actions)] and "the same series" in rollout.summary.warnings[0]


class HoldsItself:
    def __init__(self):
        self.steps, self.seen = 0, []
        self.phase, self.count, self.add = lambda: self.steps % 3, lambda me=self: len(me.seen), self.seen.append

    def __call__(self, observation):
        action = (self.phase() + self.count()) * 2 % 3
        self.steps += 1
        self.add(observation)
        return action


@dataclasses.dataclass
class WithDefaults:
    period: int = 3
    steps: int = -1

    def act(self, state):
        self.steps += 1
        return self.steps % self.period


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.zeros(0)

    def forward(self, observations):
        self.steps = self.steps + 1 if len(self.steps) else torch.zeros(len(observations))
        return (self.steps % 3).long()


@pytest.mark.parametrize("make", [HoldsItself, lambda: WithDefaults, lambda: torch.jit.script(Scripted())])
def test_state_that_is_reached_in_other_ways(make, caplog):
    assert ledger(run(Counter, make(), episodes=40)) == ledger(run(Counter, by_step, episodes=40))
    assert caplog.text == ""


def test_a_modules_step_counter_that_matters_late_counts_each_episode_apart():
    class Late(torch.nn.Module):
        steps = 0

        def forward(self, observations):
            self.steps += 1
            return torch.full((len(observations),), int(self.steps > 120))

    episodes, _ = collect(Counter, Late(), count=20, env_args={"length": 130})
    assert [episode.actions.sum() for episode in episodes] == [10] * 20


def test_a_large_nested_table_is_not_copied_for_each_episode():
    inner = set()

    class Table:
        def __init__(self):
            self.values = {state: dict.fromkeys(range(100), 0.0) for state in range(500)}

        def __call__(self, observation):
            inner.add(id(self.values[7]))
            return 0

    run(Counter, Table(), episodes=40)
    assert len(inner) == 1


class ResetWithArguments(Queue):
    def reset(self, observation):
        raise AssertionError


class TwoWays(torch.nn.Module):
    def forward(self, observations):
        return torch.zeros(len(observations), 3)

    def get_action(self, observation):
        return torch.randint(3, (1,))


def test_a_module_whose_own_method_gives_other_discrete_actions_is_refused():
    class Disagreeing(TwoWays):
        def get_action(self, observation):
            return 1

    class Agreeing(TwoWays):
        def get_action(self, observation):
            return 7, 0  # a value first

    class FromNumPy(TwoWays):
        def get_action(self, observation):
            return int(self(torch.from_numpy(observation)[None]).argmax()) + 1, None

    for module in (Disagreeing(), FromNumPy()):
        with pytest.raises(rollcast.InputError, match=r"get_action\(\) gives other actions"):
            run(Counter, module, episodes=3)
    assert run(Counter, Agreeing(), episodes=3)["warnings"] == []


class ValueFirst(torch.nn.Module):
    def forward(self, observations):
        return observations[:, 0] * 0, torch.distributions.Categorical(torch.arange(3.0).repeat(len(observations), 1))


@pytest.mark.parametrize(
    ("policy", "text"),
    [
        (ResetWithArguments(), "reset() is not called"),
        (TwoWays(), "not get_action()"),
    ],
)
def test_what_may_not_be_meant_is_warned_of_in_the_summary(policy, text):
    (warning,) = run(Counter, policy, episodes=3)["warnings"]
    assert text in warning


def test_a_value_before_a_distribution_is_not_played():
    assert ledger(run(Counter, ValueFirst(), episodes=5)) == ledger(run(Counter, lambda observation: 2, episodes=5))


def test_a_state_dict_and_probabilities_are_told_what_they_lack():
    with pytest.raises(rollcast.InputError, match="lacks the network's class"):
        run(Counter, LAYER.state_dict())
    with pytest.raises(rollcast.InputError, match="return their argmax"):
        run(Counter, lambda observation: [0.2, 0.3, 0.5])


def test_a_batched_policys_global_draws_follow_the_runs_seed():
    class Noisy:
        def act(self, observations, context):
            return np.random.randint(2, size=len(observations))

    def first_actions(seed):
        stored = rollcast.open(run("CartPole-v1", Noisy(), episodes=40, envs_per_worker=4, seed=seed).folder)
        return [stored.episode(number).actions[:8].tobytes() for number in range(40)]

    assert first_actions(0) == first_actions(0) != first_actions(1) and len(set(first_actions(0))) > 30


def test_a_parameter_named_case_gets_the_episodes_case_here_and_on_a_server():
    Path("told.py").write_text("def act(observation, case):\n    return len(case['prompt']) + case['extra']")
    cases = [{"name": "a", "prompt": "", "extra": 0}, {"name": "b", "prompt": "x", "extra": 1}]
    with served("told.py:act") as url:
        for policy in ("told.py:act", url):
            stored = rollcast.open(run("toys:Counter", policy, cases=cases, episodes=2).folder)
            assert [set(stored.episode(n).actions.tolist()) for n in range(4)] == [{0}, {0}, {2}, {2}]
    (episode,), _ = collect(Counter, lambda observation, case=1: case, count=1)
    assert set(episode.actions.tolist()) == {1}


class OnlyActions:
    def __init__(self, action_space, gain=1):
        self.action = action_space.n - gain

    def __call__(self, observation):
        return self.action


class Swapped(OnlyActions):
    def __init__(self, action_space, observation_space):
        super().__init__(action_space)


class ByKeyword(OnlyActions):
    def __init__(self, *, observation_space, action_space):
        super().__init__(action_space)


class OnlyObservations(OnlyActions):
    def __init__(self, observation_space=None, gain=1):
        self.action = observation_space.shape[0] - gain


class PassesOn(ByKeyword):
    def __init__(self, observation_space, *args):
        super().__init__(observation_space=observation_space, action_space=args[0])


@pytest.mark.parametrize("policy", [OnlyActions, PassesOn, Swapped, ByKeyword, OnlyObservations])
def test_a_constructor_gets_the_spaces_that_it_names(policy):
    assert ledger(run(Counter, policy, episodes=3)) == ledger(run(Counter, lambda _: 2, episodes=3))


def test_a_space_does_not_stand_in_for_a_forgotten_argument():
    class Tuned(OnlyActions):
        def __init__(self, gain, bias=0.0):
            self.action = 0

    with pytest.raises(rollcast.InputError, match="missing a required argument: 'gain'"):
        run(Counter, Tuned, episodes=1)


@pytest.mark.parametrize("rows_of_table", [1, 128])
def test_a_long_list_is_each_episodes_own(rows_of_table):
    class Visits:
        def __init__(self):
            self.table = [[0] * (2**14 // rows_of_table) for _ in range(rows_of_table)]

        def __call__(self, observation):
            self.table[0][5] += 1
            return self.table[0][5] % 3

    expected = ledger(run(Counter, lambda observation: (int(observation[2]) + 1) % 3, episodes=100))
    summary = run(Counter, Visits(), episodes=100)
    assert ledger(summary) == expected and summary.warnings == []


def test_a_table_that_is_first_written_in_a_late_episode_stays_that_episodes_own():
    class Table:
        def __init__(self):
            self.values = {state: {"visits": [0], "values": [0.0] * 9} for state in range(1001)}

    copier = Copier(Table())
    copies = [copier.copy() for _ in range(100)]
    copies[-2].values[7]["visits"][0] = 1
    assert copies[-1].values == copier.copy().values == Table().values


def test_a_function_that_is_chosen_at_the_first_step_is_chosen_in_each_episode():
    class Chooses:
        side = None

        def __call__(self, observation):
            if self.side is None:
                self.side = (lambda: 1) if observation[1] % 2 else (lambda: 0)
            return self.side()

    expected = ledger(run(Counter, lambda observation: int(observation[1] % 2), episodes=30))
    assert ledger(run(Counter, Chooses(), episodes=30)) == expected


class ActsOtherwise(TwoWays):
    def act(self, observation):
        return 1


def test_a_saved_module_whose_act_disagrees_with_forward_is_refused():
    torch.save(ActsOtherwise(), "model.pt")
    with pytest.raises(rollcast.InputError, match=r"act\(\) gives other actions.*--loader"):
        run(Counter, "model.pt", episodes=3, trust_code=True)


SHARING = """
import numpy as np

class InClass:
    steps = [0]

    def reset(self):
        self.steps[0] = -1

    def __call__(self, observation):
        self.steps[0] += 1
        return self.steps[0] % 3

STEPS = np.zeros(1, int)

class InGlobal:
    def act(self, observations, context):
        STEPS[0] = 0 if context.first.any() else STEPS[0] + 1
        return np.full(len(observations), STEPS[0] % 3)
"""


@pytest.mark.parametrize("name", ["InClass", "InGlobal"])
def test_a_served_class_has_its_own_variables_for_each_client(name):
    Path("sharing.py").write_text(SHARING)
    summary = run(Counter, f"sharing.py:{name}", episodes=40, shared_inference=True)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=40))


def test_a_servers_first_clients_keep_their_seeds():
    class Drawing:
        def __init__(self):
            self.rng = np.random.default_rng()

        def __call__(self, observation):
            return self.rng.integers(10**9)

    space = gym.spaces.Discrete(10**9)
    batcher = Batcher(lambda *spaces: FunctionPolicy(Drawing(), *spaces), space, space, 4)
    first, again = (batcher.answer([ActionRequest(seed, 0, {"seed": seed}) for seed in (5, 6)]) for _ in range(2))
    assert first == again and first[5] != first[6]


def test_the_case_has_an_index_in_a_run_without_cases():
    episodes, _ = collect(Counter, lambda observation, case: case["index"] % 3, count=6)
    assert {each.number: set(each.actions.tolist()) for each in episodes} == {n: {n % 3} for n in range(6)}


def test_a_plan_from_the_first_call_is_not_kept_for_other_episodes():
    class Planning:
        plan = None

        def __call__(self, observation):
            self.plan = np.polynomial.Polynomial([observation[1] % 3]) if self.plan is None else self.plan
            return int(self.plan(0))

    episodes, _ = collect(Counter, Planning())
    assert all(set(each.actions) == {each.observations[0, 1] % 3} for each in episodes)


class Unsorted(Counter):
    """Its dicts are in another order than its space's, and hold plain numbers."""

    observation_space = gym.spaces.Dict({"time": gym.spaces.Discrete(99), "constant": gym.spaces.Discrete(2)})

    def observe(self):
        return {"time": self.t, "constant": 0}


UNSORTED = """
def first(observation):
    return int(next(iter(observation.values()))) % 3

class First:
    def __call__(self, observation):
        return first(observation)
"""


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("first", {"observe": {"image": "render"}}),
        ("first", {"shared_inference": True}),
        ("First", {"shared_inference": True}),
    ],
)
def test_keys_keep_the_environments_order(name, options):
    Path("unsorted.py").write_text(UNSORTED)
    assert ledger(run(Unsorted, f"unsorted.py:{name}", episodes=6, **options)) == ledger(
        run(Counter, by_step, episodes=6)
    )


def test_a_delayed_reply_answers_the_earlier_plain_number():
    late = run(Unsorted, lambda observation: observation["time"] % 3, episodes=6, latency=2)
    assert ledger(late) == ledger(run(Counter, by_step, episodes=6, latency=2))


SERVED = """
import sys
import numpy as np
import torch

STATE = {"steps": 0, "rng": np.random.default_rng(0)}
MODEL = SCALE = STEPS = None
LATE = [0]

class Noisy:
    def __call__(self, observation):
        STATE["steps"] += 1
        return STATE["rng"].integers(3)

def loading(observation):
    global MODEL, SCALE, STEPS
    if MODEL is None:
        MODEL, SCALE = np.vectorize(int), np.ones(1)
    STEPS = 0 if STEPS is None else STEPS + 1
    return int(MODEL(STEPS * SCALE[0])) % 3

class Loading:
    def __call__(self, observation):
        return loading(observation)

class Leaving:
    def __call__(self, observation):
        sys.exit(3)

class Late:
    def __call__(self, observation):
        LATE[0] = int(observation[1]) or LATE[0]
        return LATE[0]

def likely(observation):
    return torch.distributions.Categorical(logits=torch.eye(3)[int(observation[2]) % 3])
"""


def served_class(name):
    Path("served.py").write_text(SERVED)
    policy = runpy.run_path("served.py")[name]()
    batcher = Batcher(
        lambda *spaces: FunctionPolicy(policy, *spaces), Counter.observation_space, Counter.action_space, 4
    )
    return lambda client, value=0, start=None: batcher.answer([ActionRequest(client, [0, value, 0], start)])[client]


def test_a_served_class_draws_new_numbers_for_each_episode():
    ask = served_class("Noisy")
    assert len({ask("a", start={})["actions"] for _ in range(30)}) == 3


def test_a_variable_that_changes_late_is_kept_apart_too():
    ask = served_class("Late")
    assert {ask("a")["actions"] for _ in range(250)} == {0}
    assert [ask("a", 2)["actions"], ask("b")["actions"], ask("a")["actions"]] == [2, 0, 2]


def test_a_served_policy_that_exits_fails_only_its_request():
    assert "SystemExit(3)" in str(served_class("Leaving")("a"))


@pytest.mark.parametrize("name", ["Loading", "loading", "likely"])
def test_a_served_policy_may_load_at_its_first_call_or_give_a_distribution(name):
    Path("served.py").write_text(SERVED)
    summary = run(Counter, f"served.py:{name}", episodes=40, shared_inference=True)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=40))


class CountsCalls(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, observations):
        self.calls += 1
        return torch.eye(3)[[(self.calls - 1) % 3] * len(observations)]


def test_a_module_keeps_its_state_in_order():
    summary = run(Counter, CountsCalls(), episodes=4, env_args={"length": 4}, in_order=True)
    actions = [(row["return"] - 4 * (row["seed"] % 1009) / 1009) * 8 for row in rows(summary)]
    assert actions == pytest.approx((np.arange(16) % 3).reshape(4, 4).sum(axis=1))


def test_state_that_is_filled_along_with_a_served_model_is_kept_apart():
    ask = served_class("Loading")
    assert [ask(client)["actions"] for client in "abaab"] == [0, 0, 1, 2, 1]


def test_what_is_loaded_along_with_a_model_is_kept_and_an_episodes_state_is_not():
    class Lazy:
        model = scale = steps = None

        def __call__(self, observation):
            if self.model is None:
                self.model, self.scale = torch.nn.Linear(1, 1), 1
                Path(f"load-{uuid.uuid4()}").touch()
            self.steps = 0 if self.steps is None else self.steps + 1
            return self.steps * self.scale % 3

    assert ledger(run(Counter, Lazy(), episodes=200)) == ledger(run(Counter, by_step, episodes=200))
    assert 0 < len(list(Path().glob("load-*"))) < 10


@pytest.mark.parametrize("kind", ["method", "partial"])
def test_a_choice_that_holds_the_policys_weights_is_no_model(kind):
    class Choosing:
        def __init__(self):
            self.network, self.choice = torch.nn.Linear(1, 1), None

        def even(self):
            return 0

        def odd(self):
            return 1

        def __call__(self, observation):
            if self.choice is None:
                method = self.odd if observation[1] % 2 else self.even
                self.choice = method if kind == "method" else functools.partial(method)
            return self.choice()

    episodes, _ = collect(Counter, Choosing())
    assert all(set(each.actions) == {each.observations[0, 1] % 2} for each in episodes)
