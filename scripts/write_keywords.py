"""Writes the typed keywords of the declared options.

`make options` runs it, and a test checks that its output is what the file holds.
"""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

from rollcast.options import settings
from rollcast.options.settings import NOT_FOR_EVALUATIONS, OPTIONS, VideoOptions

ROOT = Path(__file__).resolve().parents[1]
KEYWORDS = ROOT / "rollcast/options/keywords.py"
HEAD = '''"""The options as typed keywords. `make options` writes this file from settings.py, so do not edit it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, TypedDict

from rollcast.data.records import Episode
'''
OPENING, POOL = ("trust_code", "env_args", "policy_args"), ("workers", "address", "send_env")


def without(*tags):
    return [name for name, each in OPTIONS.items() if not set(tags) & set(each.tags)]


# By class: who takes it, and its options.
CLASSES = {
    "RunOptions": ("`rollcast.run`", without("rollout only")),
    "RolloutOptions": ("`Rollout`", without("run only")),
    "EvaluationOptions": (
        "`Rollout.evaluate`",
        [name for name in without("run only", "rollout only") if name not in NOT_FOR_EVALUATIONS],
    ),
    "VectorOptions": ("`make_vec`", without("needs policy")),
    "ReplayOptions": ("`Run.replay`", [*OPENING, *(each.name for each in VideoOptions.options)]),
    "OpeningOptions": ("all that builds a stored run's environment", OPENING),
    "PoolOptions": ("all that starts workers for a stored run", POOL),
}


def annotations():
    fields = (
        node for node in ast.walk(ast.parse(Path(settings.__file__).read_text())) if isinstance(node, ast.AnnAssign)
    )
    return {
        field.target.id: ast.unparse(field.annotation).strip("'") for field in fields if "option(" in ast.unparse(field)
    }


def keywords_source():
    """Each option is written once, in a base that the classes which take it share."""
    types, bases = annotations(), {}
    for name in OPTIONS:
        bases.setdefault(tuple(kind for kind, (_, names) in CLASSES.items() if name in names), []).append(name)
    lines, base_names = [HEAD], {takers: f"_{names[0].title().replace('_', '')}" for takers, names in bases.items()}
    for takers, names in bases.items():
        lines.append(f"class {base_names[takers]}(TypedDict, total=False):")
        for name in names:
            description = textwrap.fill(OPTIONS[name].description, 108, subsequent_indent=" " * 4)
            lines += [f"    {name}: {OPTIONS[name].takes or types[name]}", f'    """{description}"""']
    for kind, (taker, _) in CLASSES.items():
        own = ", ".join(base for takers, base in base_names.items() if kind in takers)
        lines += [f"class {kind}({own}):", f'    """The keywords of {taker}."""']
    formatting = [sys.executable, "-m", "ruff", "format", "--stdin-filename", KEYWORDS]
    return subprocess.check_output(formatting, input="\n".join(lines), text=True)


def sources():
    return {KEYWORDS: keywords_source()}


if __name__ == "__main__":
    KEYWORDS.write_text(keywords_source())
