"""Private names of Ray. The embedded start needs them, so it refuses a Ray that it was not tested with."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

OLDEST_TESTED, NEWEST_TESTED = (2, 44), (2, 61)
HARMLESS_PROCESSES = ("gcs_server", "raylet", "reaper")


class UntestedRayError(Exception):
    """This Ray's internals are not the ones that were tested, so its start might contact other machines."""


@contextlib.contextmanager
def quiet_driver() -> Iterator[None]:
    """Around `ray.init`. Ray would print its own account of each dead actor, and abort the program after SIGTERM.

    Joining a cluster works without these, so a name that this Ray lacks is passed over.
    """
    import ray

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError):  # it may hold the token of an earlier start
            ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            stack.enter_context(_replaced(ray._private.worker, listen_error_messages=_nothing))
        with contextlib.suppress(AttributeError):
            stack.enter_context(_replaced(ray._private.ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True))
        yield


@contextlib.contextmanager
def without_dashboard(own_address: str = "") -> Iterator[None]:
    """Around the start of a node, which then contacts only its own cluster. Raises UntestedRayError if in doubt.

    The dashboard process starts even when it is switched off, and asks cloud metadata addresses which provider it runs
    on. The two monitors only cost time. With no `own_address`, the node listens on loopback alone.
    """
    import ray

    version = re.fullmatch(r"(\d+)\.(\d+)\.\d+", ray.__version__)
    if not (version and OLDEST_TESTED <= (int(version[1]), int(version[2])) <= NEWEST_TESTED):
        raise UntestedRayError
    with contextlib.ExitStack() as stack:
        try:
            from ray._private import ray_constants, services
            from ray._private.node import Node

            start_process = services.start_ray_process

            def start_if_harmless(command: list[str], process_type: str, *args: Any, **keywords: Any) -> Any:
                if process_type not in HARMLESS_PROCESSES:
                    raise UntestedRayError
                return start_process(command, process_type, *args, **keywords)

            for context in (
                _replaced(Node, start_api_server=_nothing, start_monitor=_nothing, start_log_monitor=_nothing),
                _replaced(services, start_ray_process=start_if_harmless),
                _replaced(ray_constants, ENABLE_RAY_CLUSTER=bool(own_address)),  # this and the next are read at import
            ):
                stack.enter_context(context)
        except (ImportError, AttributeError):
            raise UntestedRayError from None
        if own_address:  # or Ray looks for it on the route to a public name server
            stack.enter_context(_replaced(services, node_ip_address_from_perspective=lambda *_: own_address))
        with contextlib.suppress(AttributeError):  # older Rays have no such hook
            stack.enter_context(_replaced(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False))
        yield


def forbid_automatic_start() -> None:
    """After `ray.shutdown`, any late call would start a stock Ray, which contacts cloud metadata addresses."""
    if hook := sys.modules.get("ray._private.auto_init_hook"):
        vars(hook)["enable_auto_connect"] = False


def raylet_pid() -> int:
    """Of the node that this program started. Ray tells no process ids."""
    return int(sys.modules["ray"]._private.worker._global_node.all_processes["raylet"][0].process.pid)


def _nothing(*args: object, **keywords: object) -> None:
    pass


@contextlib.contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
