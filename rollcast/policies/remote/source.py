"""A served policy, as actors load it."""

import os
import re
from collections.abc import Mapping

from rollcast.errors import InputError
from rollcast.options.secrets import address_without_secrets
from rollcast.policies.remote.protocol import KEY_VARIABLE
from rollcast.policies.source import PolicySource
from rollcast.usercode import Portable

SERVER_KINDS = ("openpi", "vla-eval", "rollcast")
MAPPING_ARGS = ("request", "reply", "chunk")


def replica_urls(text: str) -> list[str]:
    urls = re.split(r"\s*,\s*(?=wss?://)", text.strip().rstrip(","))
    for url in urls:
        if re.match(r"wss?://[^/?]*,", url):
            raise InputError(
                f"{text!r} is not a list of addresses. Begin each with ws://, as in ws://a:8000,ws://b:8000."
            )
    return list(dict.fromkeys(urls))


def remote_source(url: str, args: Mapping[str, object]) -> PolicySource:
    url = ",".join(replica_urls(url))
    sent = {"url": url, "api_key": os.environ.get(KEY_VARIABLE), **args}
    return PolicySource(
        address_without_secrets(url), "", "rollcast.policies.remote.client:RemotePolicy", Portable(sent)
    )
