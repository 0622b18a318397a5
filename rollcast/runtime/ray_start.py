"""Starts a private Ray that stays on this machine, or joins the cluster that the user named."""

import atexit
import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from rollcast.runtime.threads import THREAD_VARIABLES, Serial, available_cores

QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
# One node with no dashboard has nobody to report to. Left on, these take 3% of two cores.
CALM = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "debug_dump_period_milliseconds": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "memory_monitor_refresh_ms": 1000,
}


class _Starter:
    """Ray's processes die with the thread that started them, so one thread lives as long as the program."""

    serial: Serial | None = None
    embedded = False


def connect(address: str | None) -> Future[bool]:
    """Make sure that Ray is up, and tell whether it is Rollcast's own. It stays warm until the program ends."""
    if _Starter.serial is None:
        _Starter.serial = Serial("rollcast-ray")
        atexit.register(_shut_down, _Starter.serial)
    return _Starter.serial.submit(lambda: _connect(address))


def _connect(address: str | None) -> bool:
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        _start_embedded()
        _Starter.embedded = True
    return _Starter.embedded


def _start_embedded() -> None:
    variables = dict.fromkeys(THREAD_VARIABLES, "1") | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working folder
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one in the home folder
    }
    with _environment(variables):
        import ray
        from ray._private import ray_constants
        from ray._private.node import Node
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        AuthenticationTokenLoader.instance().reset_cache()
        with contextlib.ExitStack() as patches:
            # The dashboard process starts even when it is switched off, and asks cloud metadata addresses
            # which provider it runs on. The two monitors only cost time. All three are private to Ray:
            # if one is renamed, getattr fails here, before anything starts.
            for name in ("start_api_server", "start_monitor", "start_log_monitor"):
                patches.callback(setattr, Node, name, getattr(Node, name))
                setattr(Node, name, lambda *args, **keywords: None)
            # In case the user imported Ray before the variables were set.
            for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                patches.callback(setattr, ray_constants, name, getattr(ray_constants, name))
                setattr(ray_constants, name, False)
            # A TPU count of zero skips another metadata look-up.
            ray.init(
                "local",
                num_cpus=available_cores(),
                resources={"TPU": 0},
                include_dashboard=False,
                _system_config=CALM,
                **QUIET,
            )


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _shut_down(serial: Serial) -> None:
    # On the same thread, so it comes after a start that Ctrl-C caught halfway.
    with contextlib.suppress(KeyboardInterrupt, TimeoutError):
        serial.submit(lambda: _Starter.embedded and sys.modules["ray"].shutdown()).result(30)
