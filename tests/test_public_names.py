"""public_names.txt holds the names that the manual shows. To remove one, give its upgrade step in CHANGELOG.md."""

import inspect

from helpers import ROOT

import rollcast
from rollcast.cli.main import main
from rollcast.options.settings import OPTIONS
from rollcast.tools.stored import Run
from rollcast.vector.make_vec import HostedVectorEnv

PINNED = (ROOT / "tests/public_names.txt").read_text().splitlines()


def own_members(kind):
    """Those that the Python reference shows, which are the ones with a docstring."""
    return [name for name, member in vars(kind).items() if not name.startswith("_") and member.__doc__]


def current():
    for name in rollcast.__all__:
        value = getattr(rollcast, name)
        takes = inspect.isfunction(value) or not issubclass(value, Exception | dict)
        yield f"{name}({', '.join(inspect.signature(value).parameters) if takes else ''})"
    for kind in (rollcast.Rollout, rollcast.Driver, rollcast.ReplayBuffer, Run, HostedVectorEnv):
        yield from (f"{kind.__name__}.{name}" for name in own_members(kind))
    yield from (f"{name}=" for name in OPTIONS)
    for name, command in main.commands.items():
        yield from (f"rollcast {name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))


def test_the_public_names_are_the_pinned_ones():
    assert sorted(current()) == PINNED


if __name__ == "__main__":
    (ROOT / "tests/public_names.txt").write_text("".join(f"{name}\n" for name in sorted(current())))
