"""Policy servers on loopback."""

import contextlib
import os
import subprocess
import threading

from helpers import command
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


@contextlib.contextmanager
def served(spec, *options, port=0, key=""):
    arguments = command("serve", spec, "--port", port, *options)
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, env=os.environ | {"ROLLCAST_API_KEY": key}
    ) as server:
        try:
            yield server.stderr.readline().split()[-1]
        finally:
            server.kill()


@contextlib.contextmanager
def openpi_server(infer, metadata=dict, port=0):
    """As openpi's own server behaves, with its own serialiser. `infer` may raise SystemExit to hang up."""

    def talk(connection):
        with contextlib.suppress(ConnectionClosed, SystemExit):
            connection.send(msgpack_numpy.packb(metadata()))
            for message in connection:
                reply = infer(msgpack_numpy.unpackb(message))
                connection.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    with serve(talk, "127.0.0.1", port) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
