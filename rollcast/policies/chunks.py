"""Reads each row's actions from what a batched policy returned, whether or not that is a Chunk."""

from typing import Any

from rollcast.core.actions import ActionLayout, MisfitError
from rollcast.core.arrays import as_array, is_tensor
from rollcast.core.records import Array
from rollcast.policies.interface import Chunk, Decision


def chunks_by_row(result: Any, layout: ActionLayout, active: Array) -> dict[int, Any]:
    """A sequence of actions for each active row. `ActionLayout.pack_chunk` checks one."""
    actions, rows = result.actions if isinstance(result, Decision) else result, active.nonzero()[0].tolist()
    if not isinstance(actions, Chunk):
        packed = layout.pack(actions, active)
        return {row: layout.tree(packed[row : row + 1]) for row in rows}
    chunks = as_array(actions.actions) if is_tensor(actions.actions) else actions.actions
    is_tree = layout.nested and not isinstance(chunks, list)
    try:
        if len(layout.parts(chunks)[0] if is_tree else chunks) == len(active):
            return {row: layout.row(chunks, row) if is_tree else chunks[row] for row in rows}
    except (LookupError, TypeError):
        pass
    raise MisfitError(
        f"A batched policy's Chunk needs a sequence of actions for each of its {len(active)} rows, such as an array of "
        f"shape {(len(active), 'steps', *layout.shape)}.".replace("'steps'", "steps")
    )
