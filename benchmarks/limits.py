"""Bare loops, which record nothing. Each runs in one process, and gives its steps per second."""

import importlib
import itertools

import numpy as np
from workload import WIDTH, jax_mlp, make_env, rate, vector_loop

NATIVE_WIDTH, JAX_WIDTH, SCAN_STEPS = 64, 256, 256


def seeding(name):
    return "worker" if name.startswith("ALE/") else "episode"


def gymnasium_loop(name, policy_class, process):
    """Sixteen environments and the batched policy."""
    envs = [make_env(name) for _ in range(WIDTH)]
    policy = policy_class(envs[0].observation_space, envs[0].action_space)
    seeds = itertools.count(process << 24)
    observations = np.stack([env.reset(seed=next(seeds))[0] for env in envs])
    if seeding(name) == "worker":
        seeds = itertools.repeat(None)

    def advance():
        actions = policy.act(observations)
        for row, action in enumerate(actions.tolist() if policy.discrete else actions):
            observations[row], _, terminated, truncated, _ = envs[row].step(action)
            if terminated or truncated:
                observations[row] = envs[row].reset(seed=next(seeds))[0]
        return WIDTH

    return advance


def native_loop(name, policy_class, process):
    from rollcast.data.groups import Group
    from rollcast.envs.source import EnvSource

    envs = EnvSource.find(name).make(Group().with_traits(width=NATIVE_WIDTH), seed=process << 16)
    return vector_loop(envs, policy_class(envs.single_observation_space, envs.single_action_space))


def gymnax_loop(name, policy_class, process):
    """One scan over gymnax's own `step`, which keeps only the sum of the rewards."""
    import gymnax
    import jax

    (env, params), (function, weights) = gymnax.make(name.partition(":")[2]), jax_mlp(name)

    @jax.jit
    def scan(weights, carry):
        def step(carry, _):
            key, observations, states, total = carry
            key, policy_key, env_key = jax.random.split(key, 3)
            actions = function(weights, observations, policy_key)
            keys = jax.random.split(env_key, JAX_WIDTH)
            observations, states, rewards, *_ = jax.vmap(env.step, (0, 0, 0, None))(keys, states, actions, params)
            return (key, observations, states, total + rewards), None

        return jax.lax.scan(step, carry, length=SCAN_STEPS)[0]

    key = jax.random.PRNGKey(process)
    first = jax.vmap(env.reset, (0, None))(jax.random.split(key, JAX_WIDTH), params)
    carry = scan(weights, scan(weights, (key, *first, np.zeros(JAX_WIDTH, np.float32))))

    def advance():
        nonlocal carry
        carry = jax.block_until_ready(scan(weights, carry))
        return JAX_WIDTH * SCAN_STEPS

    return advance


def pettingzoo_loop(name, policy_class, process):
    """Sixteen environments, and one batched policy for each size of observation."""
    envs = [importlib.import_module(name.replace(":", ".")).parallel_env() for _ in range(WIDTH)]
    seeds, sets = itertools.count(process << 24), {}
    for agent in envs[0].possible_agents:
        spaces = envs[0].observation_space(agent), envs[0].action_space(agent)
        sets.setdefault(spaces[0].shape, (policy_class(*spaces), []))[1].append(agent)
    observations = [env.reset(seed=next(seeds))[0] for env in envs]

    def advance():
        actions = [{} for _ in envs]
        for policy, agents in sets.values():
            chosen = iter(policy.act(np.array([each[agent] for each in observations for agent in agents])).tolist())
            for own in actions:
                own.update(zip(agents, chosen, strict=False))
        for row, env in enumerate(envs):
            observations[row] = env.step(actions[row])[0]
            if not env.agents:
                observations[row] = env.reset(seed=next(seeds))[0]
        return WIDTH

    return advance


def bare_rate(name, policy_class, process, barrier):
    """All processes begin together, so that none is timed while another still compiles or imports."""
    loops = {"gymnax": gymnax_loop, "mpe2": pettingzoo_loop, "envpool": native_loop, "gymnasium.vector": native_loop}
    advance = loops.get(name.partition(":")[0], gymnasium_loop)(name, policy_class, process)
    barrier.wait()
    return rate(advance)
