"""The claim that admits one writer to a run in a store. It lasts only while it is renewed."""

import contextlib
import itertools
import json
import logging
import secrets
import threading
import time

from rollcast.errors import InputError
from rollcast.runtime.store import ConflictError, Store

CLAIM = ".claim"
RENEWAL_SECONDS, EXPIRY_SECONDS = 4, 30
log = logging.getLogger("rollcast")


class Claim:
    """One object, which is only ever replaced on the condition that it is still as last seen."""

    def __init__(self, store: Store) -> None:
        self._store, self.writer = store, secrets.token_hex(16)
        self._renewals, self._turn = itertools.count(), threading.Lock()
        self._look()

    def _look(self) -> None:
        found, content = self._store.read(CLAIM), dict[str, object]()
        with contextlib.suppress(ValueError):
            content = json.loads(found[0]) if found else {}
        self._tag: str | None = found[1].tag if found else None
        self._time = found[1].time if found else 0.0
        self.last_writer, self.is_held = content.get("writer"), bool(content.get("held"))

    def wait_until_free(self) -> None:
        """Waits for a dead writer's claim to expire. Raises InputError as soon as its writer shows that it lives."""
        if not self.is_held:
            return
        first_seen = self._tag
        seconds = min(EXPIRY_SECONDS, self._time + EXPIRY_SECONDS - self._stores_time())
        if seconds > 0:
            log.warning(f"Another run has claimed {self._store.url}. If it is dead, that expires in {seconds:.0f} s.")
        deadline = time.monotonic() + seconds
        while self.is_held and time.monotonic() < deadline:
            time.sleep(1)
            self._look()
            if self.is_held and self._tag != first_seen:
                raise self.refusal()

    def _stores_time(self) -> float:
        """This machine's clock may differ."""
        key = f"{CLAIM}-{self.writer}"
        self._store.write(key, b"", None)
        found = self._store.read(key)
        self._store.delete(key)
        return found[1].time if found else self._time

    def refusal(self) -> InputError:
        return InputError(f"Another run is writing to {self._store.url}. Wait for it to end, or choose another --out.")

    def renew(self, held: bool = True) -> None:
        """Also takes it, or gives it up. Raises ConflictError if another writer has had it meanwhile."""
        with self._turn:
            content = json.dumps({"writer": self.writer, "held": held, "renewal": next(self._renewals)}).encode()
            try:
                self._tag = self._store.write(CLAIM, content, self._tag)
            except ConflictError:
                own_tag = self._tag
                self._look()
                if self.last_writer != self.writer:
                    self._tag = own_tag  # with the other's, the next renewal would take the claim from it
                    raise
                self._tag = self._store.write(CLAIM, content, self._tag)  # only the answer to the last one was lost
