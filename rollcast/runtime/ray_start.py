"""Starts a private Ray, on this machine or on a SLURM job's nodes, or joins the cluster that the user named."""

import atexit
import contextlib
import logging
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, ClassVar

from rollcast.errors import InputError, RunError
from rollcast.private.libraries import keeping_scalers
from rollcast.private.ray import (
    NEWEST_TESTED,
    OLDEST_TESTED,
    UntestedRayError,
    forbid_automatic_start,
    quiet_driver,
    raylet_pid,
    without_dashboard,
)
from rollcast.runtime import ray_agents, slurm
from rollcast.runtime.machine import available_cores, folder_for_sockets
from rollcast.runtime.tasks import THREAD_VARIABLES, SerialThread

JOIN_SECONDS = 5
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
# One node with no dashboard has nobody to report to. Left on, these take 3% of two cores.
NO_REPORTING = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "debug_dump_period_milliseconds": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "memory_monitor_refresh_ms": 1000,
}
USUAL_PRIORITY = {"RAY_worker_niceness": "0"}  # at Ray's 15, any other busy program would starve the actors
IN_JOB = {"RAY_AUTH_MODE": "token", "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}  # a node ends at once when told to
NO_TOKEN = (
    "Put the cluster's own in RAY_AUTH_TOKEN or ~/.ray/auth_token: `ray get-auth-token` prints it on the head node. "
    "For a cluster without authentication, set RAY_AUTH_MODE=disabled."
)


class _Starter:
    """The state of Ray's start. Its processes die with the thread that started them, so that thread never ends."""

    serial: SerialThread | None = None
    embedded_node: str | None = None
    variables = frozenset[str]()  # the names of those that the embedded Ray's processes inherit
    links: ClassVar[list[str]] = []  # each alone in a folder
    other_nodes = contextlib.ExitStack()  # of a SLURM job
    connected = False  # by Rollcast, which must then disconnect


def connect(address: str | None) -> Future[bool]:
    """Make sure that Ray is up, and tell whether it is Rollcast's own. It stays warm until the program ends."""
    if _Starter.serial is None:
        _Starter.serial = SerialThread("rollcast-ray")
        atexit.register(_shut_down, _Starter.serial)
    return _Starter.serial.submit(lambda: _connect(address))


def disconnect() -> Future[None]:
    """From a Ray whose head is gone, which would otherwise end this program a minute later."""
    assert _Starter.serial
    forbid_automatic_start()
    return _Starter.serial.submit(sys.modules["ray"].shutdown)


def deleted_variables() -> frozenset[str]:
    """Those that this program has deleted since it started the embedded Ray, whose actors would still have them."""
    return _Starter.variables.difference(os.environ)


def is_on_this_machine(address: str | None) -> bool:
    """Whether the actors will be on the embedded Ray."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return bool(ray.get_runtime_context().get_node_id() == _Starter.embedded_node)
    return address == "local" or not (address or slurm.other_nodes())


def _connect(address: str | None) -> bool:
    import ray

    is_in_job = not address and slurm.other_nodes()
    address = None if address == "local" else address
    if not ray.is_initialized():
        _Starter.connected = True
        with quiet_driver():
            if address:
                _join(address)
            elif is_in_job:
                _start_in_job()
            else:
                _Starter.variables = frozenset(os.environ)
                with _environment(_own_variables(loopback=True)):
                    _start_head(available_cores())
                _Starter.embedded_node = ray.get_runtime_context().get_node_id()
            if sys.platform == "linux" and not address:
                ray_agents.reap_on_death(ray_agents.below(raylet_pid()))
    embedded = bool(ray.get_runtime_context().get_node_id() == _Starter.embedded_node)
    if embedded and address:
        raise InputError(f"This program already uses an embedded Ray. Call ray.shutdown() before joining {address}.")
    return embedded


def _join(address: str) -> None:
    import ray

    advice = "Run this on one of the cluster's nodes with --address HOST:PORT or auto, or through `ray job submit`."
    if "://" in address:
        raise InputError(f"{address} is Ray's client or dashboard, which cannot host a run. {advice}")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS).close()
        ray.init(address, **QUIET)
    except getattr(ray.exceptions, "AuthenticationError", ()):  # older Rays have no tokens
        raise InputError(f"The cluster at {address} did not accept this program's token. {NO_TOKEN}") from None
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        if versions := re.search(r"(?s)Version mismatch.*?Ray: (\S+)\s+Python: (\S+)", str(error)):
            advice = f"Use the cluster's Python {versions[2]}, and its Ray: pip install ray=={versions[1]}"
        raise InputError(f"No Ray cluster could be joined at {address} ({error}). {advice}") from None
    except Exception as error:  # Ray has no class for its time-outs
        raise RunError(f"The Ray cluster at {address} did not let this program join ({error}). Try again.") from None


def _start_in_job() -> None:
    import ray

    if not hasattr(ray.exceptions, "AuthenticationError") or os.environ.get("RAY_AUTH_MODE", "token") != "token":
        raise InputError(
            "On several nodes, anyone in the network could run code in this job unless Ray asks for a token. Use Ray "
            "2.52 or newer and unset RAY_AUTH_MODE, or play on this node alone with --address local."
        )
    with _environment(_own_variables(loopback=False) | IN_JOB):
        _start_head(slurm.own_cores(), slurm.own_address())
        step = _Starter.other_nodes.enter_context(slurm.ray_on_other_nodes(ray.get_runtime_context().gcs_address))
    nodes: Any = ray.nodes
    deadline = time.monotonic() + slurm.SRUN_SECONDS
    while (lacking := slurm.other_nodes() + 1 - len(nodes())) and step.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
    if lacking:
        logging.getLogger("rollcast").warning(f"Ray has not started on {lacking} of the job's nodes. The others play.")


def _own_variables(loopback: bool) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, "1") | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",  # with 0 it listens on loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        **USUAL_PRIORITY,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working folder
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one in the home folder
    }


def _start_head(cores: int, own_address: str = "") -> None:
    """With no address, it stays on loopback."""
    import ray

    # JAX warns of every fork. Ray's children run another program at once, so its threads do them no harm.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "subprocess")
    # A TPU count of zero skips one more look-up of cloud metadata. Ray forks, hence the care for PyAV's scalers.
    try:
        with without_dashboard(own_address), _environment(_short_ray_folder()), keeping_scalers():
            node: dict[str, Any] = {"num_cpus": cores, "resources": {"TPU": 0}}
            node |= {"_node_ip_address": own_address} if own_address else {}
            ray.init("local", include_dashboard=False, _system_config=NO_REPORTING, **node, **QUIET)
    except UntestedRayError:
        oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_TESTED, NEWEST_TESTED))
        raise InputError(
            f"Rollcast cannot start Ray {ray.__version__} without the risk that it contacts cloud metadata addresses. "
            f'The releases from {oldest} to {newest} work: pip install --force-reinstall --no-deps "ray=={newest}.*". '
            "With this one, use --workers 0, or join a cluster with --address."
        ) from None
    except Exception as error:  # Ray has no class for its time-outs
        ray.shutdown()
        raise RunError(
            f"Ray did not start ({str(error).strip().partition('. ')[0]}). A busy machine or a slow temporary folder "
            "can cause that. Try again, set RAY_TMPDIR to a local folder, or use --workers 0, which needs no Ray."
        ) from None


def _short_ray_folder() -> dict[str, str]:
    """Where the temporary folder's path is too long for Ray's sockets, Ray reaches it through a short link."""
    wanted = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if folder_for_sockets(wanted) == wanted:
        return {"RAY_TMPDIR": wanted}
    link = os.path.join(tempfile.mkdtemp(prefix="ray-", dir=folder_for_sockets(wanted)), "t")
    os.makedirs(wanted, exist_ok=True)
    os.symlink(os.path.abspath(wanted), link)
    _Starter.links.append(link)
    return {"RAY_TMPDIR": link}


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


def _shut_down(serial: SerialThread) -> None:
    # On the same thread, so it comes after a start that Ctrl-C caught halfway.
    with contextlib.suppress(KeyboardInterrupt, TimeoutError):
        serial.submit(_Starter.other_nodes.close).result(30)
    with contextlib.suppress(KeyboardInterrupt, TimeoutError):
        serial.submit(lambda: _Starter.connected and sys.modules["ray"].shutdown()).result(30)
    ray_agents.reap_now()
    for link in _Starter.links:
        shutil.rmtree(os.path.dirname(link), ignore_errors=True)
