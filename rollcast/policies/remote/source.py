"""A served policy, as actors load it."""

import os
from collections.abc import Mapping
from typing import Any

from rollcast.policies.remote.protocol import KEY_VARIABLE
from rollcast.policies.source import PolicySource
from rollcast.usercode import Portable


def remote_source(url: str, args: Mapping[str, Any]) -> PolicySource:
    sent = {"url": url, "api_key": os.environ.get(KEY_VARIABLE), **args}
    return PolicySource(url, "", "rollcast.policies.remote.client:RemotePolicy", Portable(sent))
