"""The script that --python runs. Its arguments are three file descriptors: a socket, a pipe and a crash log."""

import contextlib
import faulthandler
import fcntl
import importlib
import os
import signal
import socket
import sys
import threading
from types import ModuleType

PACKAGE = "rollcast_standalone"


def end_with_the_worker(pipe: int) -> None:
    """The worker never writes to the pipe, so it becomes readable only when the worker is gone."""

    def wait() -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    # On Linux this signal ends the process even while a simulator holds the GIL. A hang's traceback is shown first.
    faulthandler.register(signal.SIGIO, all_threads=False, chain=True)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    if sys.platform != "linux":
        threading.Thread(target=wait, daemon=True).start()


def main() -> None:
    descriptor, pipe, crash_log = descriptors = list(map(int, sys.argv[1:]))
    del sys.argv[1:]  # some simulators read the command line
    for each in descriptors:
        os.set_inheritable(each, False)
    end_with_the_worker(pipe)
    faulthandler.enable(crash_log, all_threads=False)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the worker's to act on
    connection = socket.socket(fileno=descriptor)
    os.register_at_fork(after_in_child=connection.close)  # or the worker would not see this process die

    # This folder is loaded under another name, so that neither it nor Rollcast's packages shadow the simulator's.
    package = sys.modules[PACKAGE] = ModuleType(PACKAGE)
    package.__path__ = [os.path.dirname(os.path.realpath(__file__))]
    sys.path[:] = [entry for entry in sys.path if entry not in package.__path__]
    server = importlib.import_module(f"{PACKAGE}.server").Server()
    sys.path.insert(0, os.getcwd())
    with contextlib.suppress(ConnectionError):
        server.serve(connection)


if __name__ == "__main__":
    main()
