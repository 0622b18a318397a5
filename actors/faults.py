"""What an exception means for the episodes that were in play."""

from collections.abc import Collection

from rollcast.core.actions import MisfitError, NotFiniteError, is_misfit
from rollcast.core.errors import InputError, explain
from rollcast.core.records import Fault
from rollcast.envs.external.process import InterpreterDiedError
from rollcast.policies.interface import RowError, ServerSilentError, StateLostError
from rollcast.standalone.errors import SwitchError


def fault_of(episode: int, index: int, error: BaseException, step: int, certain: bool = True) -> Fault:
    return Fault(
        episode,
        index,
        explain(error),
        step,
        certain,
        bad_input=isinstance(error, InputError | SwitchError) and not isinstance(error, NotFiniteError),
        transient=isinstance(error, StateLostError),
        blameless=isinstance(error, ServerSilentError),
        lost_its_copy=isinstance(error, InterpreterDiedError),
        fatal=is_misfit(error) or isinstance(error, SwitchError),
    )


def blame_for(error: Exception, slots: Collection[int]) -> tuple[BaseException, Collection[int]]:
    """Gives the cause of a policy's error, and which of the slots that it interrupted are surely to blame."""
    cause = (error.__cause__ or error) if isinstance(error, RowError) else error
    if isinstance(cause, StateLostError):
        return cause, ()
    if isinstance(error, RowError):
        return cause, [error.row]
    if len(slots) == 1:
        return cause, slots
    return cause, error.rows if isinstance(error, MisfitError) else ()


def is_own_fault(error: BaseException, episodes_ended: int) -> bool:
    """Whether an error in a step is surely its episode's. An interpreter that dies ends all the episodes in it."""
    return not isinstance(error, InterpreterDiedError) or episodes_ended == 1
