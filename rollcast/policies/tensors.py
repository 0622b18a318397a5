"""Where an environment gives PyTorch tensors, the user's own policy gets them too, as in a plain loop."""

from typing import Any

from rollcast.core.trees import each_array
from rollcast.policies.interface import Context, Policy
from rollcast.policies.kinds import users_part


class _TensorObservations:
    """Gives a policy tensors. If its first call fails on their type, it gets NumPy arrays from then on."""

    def __init__(self, policy: Policy, device: str) -> None:
        self._policy, self._device = policy, device
        self._takes_tensors: bool | None = None

    def act(self, observations: Any, context: Context) -> Any:
        import torch

        if self._takes_tensors is False:
            return self._policy.act(observations, context)
        tensors = each_array(lambda array: torch.as_tensor(array, device=self._device), observations)
        try:
            result = self._policy.act(tensors, context)
        except Exception as error:
            is_about_the_type = isinstance(error.__cause__ or error, TypeError | AttributeError)
            if self._takes_tensors or not is_about_the_type:
                raise
            try:
                result, self._takes_tensors = self._policy.act(observations, context), False
            except Exception:
                raise error from error.__cause__
            return result
        self._takes_tensors = True
        return result


def with_tensors(policy: Any, device: str) -> Policy:
    """Rollcast's own policies, such as those for model files, take arrays."""
    return _TensorObservations(policy, device) if device and users_part(policy) is not None else policy
