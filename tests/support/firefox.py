"""Drives Debian's Firefox through WebDriver BiDi. Playwright needs commands that it does not have."""

import contextlib
import json
import subprocess
import tempfile

from processes import wait_until
from websockets.sync.client import connect


class Page:
    def __init__(self, socket):
        self._socket, self.errors = socket, []
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(120)))["type"] == "event":
            if message["params"]["type"] == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, address):
        self._send("browsingContext.navigate", context=self._context, url=address, wait="complete")

    def evaluate(self, expression):
        answer = self._send(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=False
        )
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def wait_for(self, selector, text="", then="click"):
        """Until an element with that text is there. Calls its method `then`."""
        found = f"[...document.querySelectorAll({selector!r})].find(each => each.textContent.includes({text!r}))"
        wait_until(lambda: self.evaluate(f"(each => (each?.{then}(), Boolean(each)))({found})"), 120)

    def type(self, keys):
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._send(
            "input.performActions", context=self._context, actions=[{"type": "key", "id": "k", "actions": actions}]
        )


@contextlib.contextmanager
def firefox():
    """It calls its makers when it starts, so use it only in a network with no way out."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["firefox-esr", "--headless", "--remote-debugging-port=0", "--profile", profile]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
            try:
                address = next(line for line in browser.stderr if "BiDi listening" in line).split()[-1]
                with connect(f"{address}/session", proxy=None, open_timeout=120, ping_interval=None) as socket:
                    yield Page(socket)
            finally:
                browser.kill()
