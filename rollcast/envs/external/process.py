"""The interpreter of --python, and the Gymnasium environment that stands for one of those in it."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from rollcast import standalone
from rollcast.data.transitions import build_space
from rollcast.envs.raw_score import Step
from rollcast.errors import InputError, RunError, with_users_paths
from rollcast.standalone import wire
from rollcast.standalone.building import Recipe
from rollcast.standalone.objects import Opaque
from rollcast.standalone.rendering import HasCameras
from rollcast.standalone.shortcuts import Shortcuts

SCRIPT = Path(standalone.__file__).with_name("__main__.py")
CLOSING_SECONDS = 2
CHECK = "import sys; assert sys.version_info >= (3, 8), 'it is older than Python 3.8'; import numpy"
VERSION_SUFFIX = " (--python)"  # after the name of a package in the other interpreter


class ExternalError(RunError):
    """An exception in the other interpreter. Its message is the traceback from there."""

    def __init__(self, text: str, kind: str = "", brief: str = "") -> None:
        super().__init__(with_users_paths(text))
        self.kind, self.brief = kind, brief  # the name of its class, and its last line


class InterpreterDiedError(RunError):
    """The other interpreter's process has ended, and all its environments with it."""


def result_of(reply: dict[str, Any]) -> Any:
    if "result" in reply:
        return reply["result"]
    error = reply["error"]
    if error["kind"] == InputError.__name__:
        raise InputError(error["text"])
    raise ExternalError(**error)


class _ThreadState(threading.local):
    """Each actor has a thread of its own, and so its own interpreters."""

    def __init__(self) -> None:
        self.shared: dict[str, InterpreterProcess] = {}  # by path
        self.keepers = 0
        self.on_crash: Any = None


_state = _ThreadState()


def set_crash_handler(on_crash: object) -> None:
    """From now on, an interpreter's death calls `on_crash` with its traceback, which may be empty."""
    _state.on_crash = on_crash


@contextlib.contextmanager
def interpreters_kept() -> Iterator[None]:
    """Meanwhile, a shared interpreter that has no environment left stays up, since imports are slow."""
    _state.keepers += 1
    try:
        yield
    finally:
        _state.keepers -= 1
        for process in list(_state.shared.values()):
            process.close_if_unused()


class InterpreterProcess:
    """One running interpreter. Whoever needs it adds 1 to `users`, and later calls `release`."""

    def __init__(self, python: str) -> None:
        if os.name != "posix":
            raise InputError("--python needs Linux or macOS. Install Rollcast beside the simulator instead.")
        self.python, self.users, self.is_alive, self._is_ready = python, 0, True, False
        command = os.path.join(python, "bin", "python") if os.path.isdir(python) else python
        self._resources = contextlib.ExitStack()
        self._connection, far_end = socket.socketpair()
        self._connection.settimeout(None)
        pipe, self._pipe = os.pipe()
        self._crash_log = self._resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._resources.callback(os.close, self._pipe)
        descriptors = far_end.fileno(), pipe, self._crash_log.fileno()
        try:
            arguments = [command, "-u", str(SCRIPT), *map(str, descriptors)]
            self._process = subprocess.Popen(arguments, pass_fds=descriptors, env=_variables())
        except OSError as error:
            self._connection.close()
            self._resources.close()
            raise InputError(
                f"--python {command} cannot be run on {socket.gethostname()}: {error.strerror}. "
                "Give the path of a Python that has the simulator, such as venv/bin/python."
            ) from None
        finally:
            far_end.close()
            os.close(pipe)
        try:
            self.receive()
        except InterpreterDiedError as death:
            raise InputError(_why_it_cannot_start(command) or str(death)) from None
        self._is_ready = True

    @classmethod
    def shared(cls, python: str) -> "InterpreterProcess":
        if python not in _state.shared:
            _state.shared[python] = cls(python)
        return _state.shared[python]

    def call(self, *message: object) -> Any:
        self.send(*message)
        return self.receive()

    def send(self, *message: object) -> None:
        encoder = wire.Encoder()
        encoded = encoder.encode(list(message))
        self._guarded(encoder.send, self._connection, encoded)

    def receive(self) -> Any:
        return result_of(self._guarded(wire.receive, self._connection))

    def _guarded(self, transfer: Any, *args: Any) -> Any:
        if not self.is_alive:
            raise InterpreterDiedError(f"The process of {self.python} has died.")
        try:
            return transfer(*args)
        except (EOFError, OSError):
            raise self._death() from None
        except BaseException:  # such as Ctrl-C. The rest of the message would be taken for the next one
            self._end(timeout=0)
            raise

    def _death(self) -> InterpreterDiedError:
        self._crash_log.seek(0)
        traceback = with_users_paths(self._crash_log.read())
        status = self._end(CLOSING_SECONDS)
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        message = f"The process of {self.python} {how}."
        if self._is_ready and _state.on_crash:
            print(message, file=sys.stderr, flush=True)
            _state.on_crash(traceback)
        return InterpreterDiedError(f"{message}\n{traceback}".rstrip())

    def release(self) -> None:
        self.users -= 1
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if self.is_alive and not self.users and not (_state.keepers and _state.shared.get(self.python) is self):
            self._end(CLOSING_SECONDS)

    def _end(self, timeout: float) -> int:
        self.is_alive = False
        if _state.shared.get(self.python) is self:
            del _state.shared[self.python]
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # it then ends by itself
        self._connection.close()
        with self._resources, contextlib.suppress(subprocess.TimeoutExpired):
            try:
                self._process.wait(timeout)
            finally:
                self._process.kill()
        return self._process.wait()


def _variables() -> dict[str, str]:
    """Without those that would make it load this interpreter's packages."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    own = [entry for entry in entries if entry and not Path(entry).is_relative_to(Path(sys.prefix, "lib"))]
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONHOME", "PYTHONPATH")}
    return kept | ({"PYTHONPATH": os.pathsep.join(own)} if own else {})


def _why_it_cannot_start(command: str) -> str:
    done = subprocess.run(
        [command, "-c", CHECK], capture_output=True, text=True, errors="replace", env=_variables(), input=""
    )
    if not done.returncode:
        return f"--python {command} ended without running Rollcast's script. Is it a Python interpreter?"
    reason = (done.stderr.strip() or f"it exited with {done.returncode}").splitlines()[-1]
    advice = f"Run: {command} -m pip install numpy" if "numpy" in reason else "Give Python 3.8 or newer, with NumPy."
    return f"--python {command} cannot start: {reason}\n{advice}"


class ExternalEnv(gym.Env[Any, Any], HasCameras, Opaque):
    """Each method is a message to `rollcast.standalone.server.HostedEnv`."""

    def __init__(self, process: InterpreterProcess, recipe: Recipe) -> None:
        self.process, self._is_open = process, False
        process.users += 1
        try:
            found = process.call("build", dict(zip(Recipe.__annotations__, recipe, strict=True)))
            self.observation_space, self.action_space = map(build_space, found["spaces"])
        except BaseException:
            process.release()
            raise
        self.number, self._is_open = found["number"], True
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": found["frame_rate"]}
        self.render_mode = found["render_mode"] or ("rgb_array" if recipe.render else None)
        self.step_limit: int | None = found["step_limit"]
        self.wrappers_applied: int = found["wrappers_applied"]
        self.constructor_draws: bool = found["constructor_draws"]
        self.is_user_defined: bool = found["is_user_defined"]
        self.normalises_observations: bool = found["normalises_observations"]
        self.versions = {name + VERSION_SUFFIX: version for name, version in found["versions"].items()}
        for name in found["methods"]:
            setattr(self, name, functools.partial(self._call_method, name))
        self.step_reply: dict[str, Any] | Exception | None = None  # to a step that was sent with the others'

    def call(self, method: str, *args: object) -> Any:
        return self.process.call("call", self.number, method, args)

    def _call_method(self, name: str, *args: object) -> Any:
        return self.call("call_method", name, args)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # for wrappers on this side that draw on `np_random`
        observation, info = self.process.call("reset", self.number, seed, options)
        return observation, info

    def step(self, action: object) -> Step:
        if self.step_reply is None:
            send_steps([self], [action])
        reply, self.step_reply = self.step_reply, None
        if isinstance(reply, Exception):
            raise reply
        assert reply is not None
        return tuple(result_of(reply))

    def render(self, **args: object) -> Any:
        try:
            return self.call("render", args)
        except ExternalError as error:
            raise NotImplementedError if error.kind == NotImplementedError.__name__ else error from None

    def draw_camera(self, name: str, size: Sequence[int] | None) -> Any:
        return self.call("draw_camera", name, size)

    @contextlib.contextmanager
    def while_rendering(self, keeps_draws: bool, shortcuts: Shortcuts | None) -> Iterator[None]:
        self.call("begin_frame", keeps_draws, shortcuts)
        try:
            yield
        finally:
            if self.process.is_alive:
                self.call("end_frame")

    def generators(self, with_unused: bool) -> dict[str, "ExternalGenerator"]:
        return {path: ExternalGenerator(self, path) for path in self.call("list_generators", with_unused)}

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            try:
                if self.process.is_alive:
                    self.process.call("close", self.number)
            finally:
                self.process.release()


class ExternalState(NamedTuple):
    """The StateAccess of an ExternalEnv."""

    env: ExternalEnv

    def save(self) -> bytes:
        return bytes(self.env.call("save_state"))

    def load(self, state: bytes) -> None:
        self.env.call("load_state", state)


@dataclass(frozen=True)
class ExternalGenerator:
    """One of that environment's random generators, with the methods of `random.Random` that save and seed it."""

    env: ExternalEnv
    path: str

    def getstate(self) -> Any:
        return self.env.call("get_state", self.path)

    def setstate(self, state: object) -> None:
        self.env.call("set_state", self.path, state)

    def seed(self, seed: int) -> None:
        self.env.call("set_seed", self.path, seed)


def send_steps(envs: Sequence[ExternalEnv], actions: Sequence[object]) -> None:
    """Steps them with one message to each process, all at once. Each one's next `step` then gives its result."""
    by_process = defaultdict[InterpreterProcess, list[int]](list)
    for place, env in enumerate(envs):
        by_process[env.process].append(place)
    for process, places in by_process.items():
        with contextlib.suppress(InterpreterDiedError):  # receiving raises it again
            process.send("step", [envs[place].number for place in places], [actions[place] for place in places])
    for process, places in by_process.items():
        try:
            replies = process.receive()
        except InterpreterDiedError as error:
            replies = [error] * len(places)
        for place, reply in zip(places, replies, strict=True):
            envs[place].step_reply = reply
