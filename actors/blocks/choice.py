"""Whether episodes are played a block at a time. Whatever must see each step needs the ordinary Sampler."""

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.batches.jax_envs import JaxEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.blocks.sampler import BlockSampler
from rollcast.actors.blocks.vector_player import VectorPlayer
from rollcast.actors.messages import ActorConfig, Output
from rollcast.actors.policy_runner import PolicyRunner
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.policies.jax_policy import JaxPolicy


def needs_each_step(batch: EnvBatch, config: ActorConfig) -> bool:
    settings = config.settings
    options = settings.policy.latency, settings.frames.overlay, settings.output.keep_observations
    return batch.renders or batch.group.width == 1 or any(options) or not config.scoring.reads_only_final_infos


def can_compile(batch: EnvBatch, policy: Policy) -> bool:
    """Whether the environment and the policy can run as one JAX program."""
    if not (isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)):
        return False
    return not (batch.has_params_by_episode or batch.action_layout.nested)


def open_block_sampler(batch: EnvBatch, config: ActorConfig, policy: Policy, output: Output) -> BlockSampler | None:
    if needs_each_step(batch, config):
        return None
    keeps_observations = output != "nothing" or config.scoring.needs_whole_episodes
    if can_compile(batch, policy):
        from rollcast.actors.blocks.jax_player import JaxPlayer

        assert isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)
        player = JaxPlayer(batch, policy, keeps_observations, is_for_fragments=output == "fragments")
        return BlockSampler(batch, config, policy, player, output)
    if not isinstance(batch, VectorEnvBatch) or isinstance(policy, FunctionPolicy | ServedPolicy):
        return None
    if output == "fragments" or batch.group.max_steps or batch.group.traits.reward_size > 1:
        return None
    runner = PolicyRunner(policy, batch, config.settings, keeps_observations, in_lockstep=True)
    return BlockSampler(batch, config, policy, VectorPlayer(batch, runner, keeps_observations), output)
