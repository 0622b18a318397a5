"""Meta-World's scripted experts, each playing the case that has its task's name."""

from metaworld.policies import ENV_POLICY_MAP


class Experts:
    def __init__(self, observation_space, action_space):
        self.experts = {task: expert() for task, expert in ENV_POLICY_MAP.items()}

    def act(self, observations, context):
        pairs = zip(context.cases, observations, strict=True)
        return [self.experts[case["name"]].get_action(observation).clip(-1, 1) for case, observation in pairs]
