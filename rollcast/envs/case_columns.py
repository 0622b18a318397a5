"""The columns of a cases file, and the ways in which people spell them."""

import re

SPELLINGS = {
    "name": ("name", "case"),
    "env": ("env", "environment", "env_id"),
    "env_args": ("env_args", "env_arg", "env_kwargs", "args", "arg"),
    "options": ("options", "option", "reset_options"),
    "seed": ("seed",),
    "max_steps": ("max_steps", "step_limit", "max_episode_steps"),
    "episodes": ("episodes",),
}
COLUMNS = {spelling.replace("_", ""): name for name, spellings in SPELLINGS.items() for spelling in spellings}


def column_of(heading: str) -> tuple[str | None, str]:
    """The known column that a heading means, and the key after its dot: `options.low`."""
    head, _, key = heading.strip().partition(".")
    column = COLUMNS.get(re.sub(r"[\s_-]", "", head.lower()))
    # A key keeps its capitals, unless the whole heading was put in another case.
    key = re.sub(r"\s+", "_", key.strip())
    return column, key.lower() if not head.islower() and (key.isupper() or key.istitle()) else key
