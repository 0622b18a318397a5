"""Private names of Ray. They are why its version is pinned: if one is renamed, the start fails before anything runs."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def quiet_driver() -> Iterator[None]:
    """Around `ray.init`. Ray would print its own account of each dead actor, and abort the program after SIGTERM."""
    import ray

    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]  # of an earlier start
    with (
        _replaced(ray._private.worker, listen_error_messages=_nothing),
        _replaced(ray._private.ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
    ):
        yield


@contextlib.contextmanager
def without_dashboard() -> Iterator[None]:
    """Around `ray.init` of a new node, which then stays on this machine.

    The dashboard process starts even when it is switched off, and asks cloud metadata addresses which provider it runs
    on. The two monitors only cost time.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    with (
        _replaced(Node, start_api_server=_nothing, start_monitor=_nothing, start_log_monitor=_nothing),
        _replaced(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),  # read at import
    ):
        yield


def raylet_pid() -> int:
    """Of the node that this program started. Ray tells no process ids."""
    return int(sys.modules["ray"]._private.worker._global_node.all_processes["raylet"][0].process.pid)


def _nothing(*args: Any, **keywords: Any) -> None:
    pass


@contextlib.contextmanager
def _replaced(owner: object, **values: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
