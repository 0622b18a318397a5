"""Policies that a URL names, as files on this machine."""

import contextlib
import re
from pathlib import Path

from rollcast import usercode
from rollcast.errors import InputError, suggest
from rollcast.policies.source import is_server_address
from rollcast.runtime.store import Store, files_in, is_url, local_path

SIDE_FILES = (".pkl", ".yml", ".yaml", ".json", ".data")  # statistics and settings, which lie beside a model
WILDCARD = re.compile(r"[*?\[{]")
NOT_POLICIES = re.compile(r"(^|/)(ledger|videos|observations|tensorboard|logs)/(?!.*\.(zip|onnx|pt2?|pth|pkl|yml)$)")


def is_stored_policy(policy: object) -> bool:
    return is_url(policy) and not is_server_address(str(policy))


def fetched(policy: object) -> object:
    """The path of a current copy, for the URL of a file, a folder or a pattern. Any other policy is given back."""
    if not is_stored_policy(policy):
        return policy
    url = str(policy).rstrip("/")
    if url.startswith("hf://"):
        return str(_from_hub(url))
    if usercode.is_reference(url):
        raise InputError(f"Code is not loaded from a store. Download {url.rpartition(':')[0]}, and name the copy.")
    if wildcard := WILDCARD.search(url):
        fetch_folder(url[: wildcard.start()].rpartition("/")[0])
    elif not fetch_folder(url):
        _fetch_file(*url.rsplit("/", 1))
    return str(local_path(url, "policies"))


def fetch_folder(url: str) -> bool:
    """Says whether anything lies there."""
    store = Store(url)
    objects = {key: each for key, each in store.listing().items() if not NOT_POLICIES.search(key)}
    with store.copying_to("policies") as folder:
        for key, path in files_in(folder):
            if key not in objects:
                path.unlink()
        store.download(objects, folder)
    return bool(objects)


def _fetch_file(parent: str, name: str) -> None:
    if parent.endswith("/"):
        raise InputError(f"{parent}/{name} is empty. Give the URL of a model, or of a folder that holds some.")
    store = Store(parent)
    objects, folders = store.beside()
    if not (wanted := {name, f"{name}.zip"} & objects.keys()):
        raise InputError(f"There is nothing at {parent}/{name}.{suggest(name, objects) or ' Check the URL.'}")
    is_agent = any(key.endswith(".zip") for key in wanted)
    if is_agent:  # the Zoo keeps an agent's settings one folder down
        for folder in folders:
            objects |= store.beside(folder)[0]
    with store.copying_to("policies") as copy:
        for key, path in files_in(copy):
            if key not in objects and key.count("/") <= is_agent:
                path.unlink()
        store.download({key: each for key, each in objects.items() if key in wanted or key.endswith(SIDE_FILES)}, copy)
        # Whose statistics a file holds can depend on which other agents lie beside it.
        for key in objects:
            if key.endswith(".zip") and "/" not in key:
                with contextlib.suppress(FileExistsError):
                    (copy / key).touch(exist_ok=False)


def _from_hub(url: str) -> Path:
    """The path names the revision, so the run records it."""
    if not (parts := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+))?", url)):
        raise InputError(f"{url} is no model of the Hub. Write hf://OWNER/NAME, with @REVISION or /FILE if you like.")
    repository, revision, file = parts.groups()
    hub = usercode.require("huggingface_hub", url)
    wanted = file and [file, f"{file}.zip", f"{file}/*", *(f"*{suffix}" for suffix in SIDE_FILES)]
    try:
        snapshot = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
    except Exception as error:
        raise InputError(
            f"{url} cannot be fetched: {str(error).splitlines()[0]} Check its name, and for a private model HF_TOKEN."
        ) from None
    link = local_path(f"hf://{repository}@{snapshot.name}", "policies")
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.unlink(missing_ok=True)
        link.symlink_to(snapshot)
    return link / (file or "")
