"""Starts the interpreter of --python, sends it messages, and ends it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcast import standalone
from rollcast.core.errors import InputError, RunError, with_users_paths
from rollcast.standalone import wire
from rollcast.standalone.errors import UsageError

SCRIPT = Path(standalone.__file__).with_name("__main__.py")
CLOSING_SECONDS = 2
CHECK = "import sys; assert sys.version_info >= (3, 8), 'it is older than Python 3.8'; import numpy"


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
    if error["kind"] == UsageError.__name__:
        raise InputError(error["text"])
    raise ExternalError(**error)


class _ThreadState(threading.local):
    """Each actor has a thread of its own, and so its own interpreters."""

    def __init__(self) -> None:
        self.shared: dict[str, InterpreterProcess] = {}  # by path
        self.keepers = 0
        self.on_crash: Any = None


_state = _ThreadState()


def set_crash_handler(on_crash: Any) -> None:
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

    def call(self, *message: Any) -> Any:
        self.send(*message)
        return self.receive()

    def send(self, *message: Any) -> None:
        encoder = wire.Encoder()
        try:
            encoded = encoder.encode(list(message))
        except UsageError as error:
            raise InputError(str(error)) from None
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
