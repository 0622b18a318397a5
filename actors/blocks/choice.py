"""Whether episodes are played a block at a time. Whatever must see each step needs the ordinary Sampler."""

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.batches.jax_envs import JaxEnvBatch
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.blocks.collector import BlockCollector
from rollcast.actors.blocks.interface import BlockPlayer
from rollcast.actors.blocks.sampler import BlockSampler
from rollcast.actors.blocks.single_env_player import SingleEnvPlayer
from rollcast.actors.blocks.stepwise_player import StepwisePlayer
from rollcast.actors.blocks.vector_player import VectorPlayer
from rollcast.actors.messages import ActorConfig, Output
from rollcast.actors.policy_runner import PolicyRunner
from rollcast.core.layout import LARGE_ROW_BYTES
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.policies.jax_policy import JaxPolicy


def needs_each_step(batch: EnvBatch, config: ActorConfig) -> bool:
    settings = config.settings
    options = settings.policy.latency, settings.frames.overlay, settings.output.keep_observations
    return batch.renders or batch.group.width == 1 or any(options) or not config.scoring.records_only_final_infos


def can_compile(batch: EnvBatch, policy: Policy) -> bool:
    """Whether the environment and the policy can run as one JAX program."""
    if not (isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)):
        return False
    return not (batch.has_params_by_episode or batch.action_layout.nested)


def _stepwise_player(batch: EnvBatch, policy: Policy, output: Output) -> type[StepwisePlayer] | None:
    group, layout = batch.group, batch.observation_layout
    if output == "fragments" or isinstance(policy, ServedPolicy):
        return None
    if isinstance(batch, VectorEnvBatch):
        is_plain = not (isinstance(policy, FunctionPolicy) or group.max_steps or group.traits.reward_size > 1)
        return VectorPlayer if is_plain else None
    has_small_observations = layout.row_bytes < LARGE_ROW_BYTES and not layout.dtype.hasobject
    return SingleEnvPlayer if isinstance(batch, SingleEnvBatch) and has_small_observations else None


def open_block_sampler(batch: EnvBatch, config: ActorConfig, policy: Policy, output: Output) -> BlockSampler | None:
    stepwise_player = _stepwise_player(batch, policy, output)
    if needs_each_step(batch, config) or not (stepwise_player or can_compile(batch, policy)):
        return None
    episodes = BlockCollector(batch, config, for_consumer=output == "episodes")
    keeps_observations = episodes.keeps_observations or output == "fragments"
    player: BlockPlayer
    if stepwise_player:
        runner = PolicyRunner(policy, batch, config.settings, keeps_observations, in_lockstep=True)
        player = stepwise_player(batch, runner, episodes.scorer, keeps_observations)
    else:
        from rollcast.actors.blocks.jax_player import JaxPlayer

        assert isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)
        player = JaxPlayer(batch, policy, episodes.scorer.success_keys, keeps_observations, output == "fragments")
    return BlockSampler(batch, policy, player, episodes, config.settings.env.seed, output)
