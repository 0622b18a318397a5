"""Object storage, through obstore, and the folders in which this machine keeps its copies of what lies there."""

import contextlib
import datetime
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import filelock

from rollcast import usercode
from rollcast.errors import InputError, RollcastError, suggest

T = TypeVar("T")
Purpose = Literal["reading", "writing", "policies"]
SCHEMES = ("s3", "gs", "az")
TRANSFERS = 8  # at a time
# What a store's answer holds, and what the user can do about it.
ADVICE = {
    "NoSuchBucket": "There is no such bucket. Make it, or correct its name.",
    "403 Forbidden|401 Unauthorized|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken": (
        "The store does not accept these credentials. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE, and the bucket's policy."
    ),
    "redirect|AuthorizationHeaderMalformed": "The bucket is in another region. Set AWS_REGION.",
    "error sending request|timed out": "The store does not answer. Check the network and AWS_ENDPOINT_URL.",
}


class StoreError(InputError):
    """A request to the store has failed."""


class ConflictError(RollcastError):
    """A conditional write found something other than it expected."""


class Stored(NamedTuple):
    """What a listing says of one object."""

    size: int
    tag: str  # it changes with the content
    time: float  # by the store's clock

    @property
    def stamp(self) -> int:
        """A copy gets this as its time in nanoseconds, so that the file itself shows which version it is."""
        return int(self.time) * 10**9 + zlib.crc32(self.tag.encode()) % 10**9


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"(?i)[a-z][a-z0-9+]+://", text) is not None


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rollcast").absolute()


def _endpoint() -> str:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""


def local_path(url: str, purpose: Purpose) -> Path:
    scheme, _, rest = url.partition("://")
    if not rest.strip("/") or {".", "..", ""} & set(rest.rstrip("/").split("/")):
        raise InputError(f"{url} is no valid URL. Write it as {scheme}://BUCKET/PATH, with no empty or dotted part.")
    return _cache() / purpose / f"{zlib.crc32(_endpoint().encode()):08x}" / scheme.lower() / rest


def with_urls(text: object) -> str:
    """With the URL in place of each local copy's path, since that holds on any machine."""
    return re.sub(rf"{re.escape(str(_cache()))}/\w+/[0-9a-f]{{8}}/(\w+)/", r"\1://", str(text))


def each_at_once(function: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(TRANSFERS) as threads:
        list(threads.map(function, items))


class Store:
    """The objects below one URL, by their keys relative to it. Every call blocks."""

    def __init__(self, url: str) -> None:
        self.url, scheme = url.rstrip("/"), url.partition("://")[0].lower()
        if scheme not in SCHEMES:
            known = ", ".join(f"{each}://" for each in SCHEMES)
            raise InputError(
                f"{url} is in no store that Rollcast knows. Give a path, or {known}{suggest(scheme, SCHEMES)}"
            )
        local_path(url, "reading")
        self._library = usercode.require("obstore.store", url)
        self._is_closed = False
        options = _s3_options(url) if scheme == "s3" else {}
        with self._errors():
            self._quick, self._patient = (self._connect(scheme, options, seconds) for seconds in (10, 120))

    def _connect(self, scheme: str, options: Mapping[str, object], seconds: int) -> Any:
        bucket, _, prefix = self.url.partition("://")[2].partition("/")
        kind = getattr(self._library, {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}[scheme])
        client = {"timeout": f"{seconds}s", "allow_http": _endpoint().startswith("http://")}
        retries = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=seconds)}
        return kind(bucket, prefix=prefix or None, client_options=client, retry_config=retries, **options)

    def close(self) -> None:
        """No further request begins. One that is under way on another thread may still arrive."""
        self._is_closed = True

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """FileNotFoundError passes, for an object that is absent."""
        from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

        if self._is_closed:
            raise StoreError(f"The connection to {self.url} has been closed.")
        try:
            yield
        except (AlreadyExistsError, PreconditionError):
            raise ConflictError(f"Another run has written to {self.url}.") from None
        except (BaseError, ValueError, FileNotFoundError) as error:
            if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                raise
            advice = (text for pattern, text in ADVICE.items() if re.search(pattern, str(error)))
            raise StoreError(f"{self.url} cannot be used. {next(advice, str(error).splitlines()[0])}") from None

    def listing(self, prefix: str = "") -> dict[str, Stored]:
        """All below a folder, at any depth."""
        with self._errors():
            return _by_key(self._quick.list(prefix or None).collect())

    def beside(self, prefix: str = "") -> tuple[dict[str, Stored], list[str]]:
        """The objects and the folders that lie directly in a folder."""
        with self._errors():
            found = self._quick.list_with_delimiter(prefix or None)
        return _by_key(found["objects"]), list(found["common_prefixes"])

    def read(self, key: str) -> tuple[bytes, Stored] | None:
        with contextlib.suppress(FileNotFoundError), self._errors():
            found = self._quick.get(key)
            (stored,) = _by_key([found.meta]).values()
            return bytes(found.bytes()), stored
        return None

    def write(self, key: str, data: bytes, replaces: str | None) -> str:
        """Only if the object has the tag `replaces`, or is absent for None. Gives the new tag."""
        store = self._quick if len(data) < 2**16 else self._patient
        try:
            with self._errors():
                return str(store.put(key, data, mode={"e_tag": replaces} if replaces else "create")["e_tag"])
        except FileNotFoundError:
            raise ConflictError(f"{self.url} has been removed.") from None

    def upload(self, key: str, path: Path) -> None:
        with path.open("rb") as file, self._errors():  # it may be renamed or replaced meanwhile
            self._patient.put(key, file)

    def copy(self, source: str, key: str) -> None:
        with self._errors():
            self._patient.copy(source, key)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._errors():
            self._quick.delete(key)

    def download(self, objects: Mapping[str, Stored], folder: Path) -> None:
        """Those of which the folder has no current copy. One that has gone since it was listed is passed over."""

        def one(key: str) -> None:
            path, stored = folder / key, objects[key]
            if path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns) == (stored.size, stored.stamp):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.partial")
            with contextlib.suppress(FileNotFoundError), self._errors():
                chunks = self._patient.get(key)
                with partial.open("wb") as file:
                    file.writelines(chunks)
                os.utime(partial, ns=(stored.stamp, stored.stamp))
                partial.replace(path)

        each_at_once(one, objects)

    @contextlib.contextmanager
    def copying_to(self, purpose: Purpose) -> Iterator[Path]:
        """The folder for this URL. Other programs that copy from the same bucket wait meanwhile."""
        bucket = local_path("/".join(self.url.split("/")[:3]), purpose)
        try:
            bucket.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(bucket / ".copying"):
                yield local_path(self.url, purpose)
        except OSError as error:
            raise InputError(
                f"No copy of {self.url} can be kept on this machine: {error}. Make room, or set XDG_CACHE_HOME."
            ) from None


def _s3_options(url: str) -> dict[str, object]:
    """boto3 finds the credentials, since it knows profiles and roles, and obeys AWS_EC2_METADATA_DISABLED."""
    boto3 = usercode.require("boto3", url)
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        provider = Boto3CredentialProvider(session)
    except Exception as error:
        cause = "none were found" if isinstance(error, ValueError) else error
        raise InputError(
            f"{url} needs credentials, and {cause}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from None
    return {"credential_provider": provider, **({"endpoint": _endpoint()} if _endpoint() else {})}


def _by_key(objects: Iterable[Mapping[str, Any]]) -> dict[str, Stored]:
    """Without the empty objects by which some tools mark a folder."""
    found = {each["path"]: Stored(each["size"], each["e_tag"], each["last_modified"].timestamp()) for each in objects}
    folders = {key.rpartition("/")[0] for key in found}
    return {key: stored for key, stored in found.items() if key and key not in folders}


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each with its key. Hidden ones are left out: they are locks, or not yet whole."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = "" if parent == str(folder) else f"{Path(parent).relative_to(folder).as_posix()}/"
        yield from ((prefix + name, Path(parent, name)) for name in names if not name.startswith("."))
