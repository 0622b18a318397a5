"""Writes the manual's reference pages from the declared options, the commands and the docstrings.

`make options` runs it, and a test checks that its output is what the files hold. Each page's text before its first
section is written by hand.
"""

import inspect
import re
from pathlib import Path

import click

import rollcast
from rollcast.cli.main import main
from rollcast.options.settings import CONFIGS, OPTIONS
from rollcast.sb3 import EvalCallback

DOCS = Path(__file__).resolve().parents[1] / "docs"
SUBJECTS = {
    "Running": "run Rollout Episode Fragment Individual ReplayBuffer",
    "Stored runs": "open Run open_all Runs compare branch verify",
    "Results": "Summary Evaluation Comparison Branching Verification",
    "Policies": "Context Decision Chunk JaxPolicy",
    "Environments": "make_vec HostedVectorEnv Driver StackFrames FlattenPaths",
    "Plug-ins": "EnvBatch EpisodeEnd ExportFormat Export",
    "Errors": "RollcastError InputError RunError",
}
# Of these classes, only some members are for users.
MEMBERS = {"EnvBatch": "set_spaces env_args_for options_for reset step render close", "Context": "", "JaxPolicy": ""}
NOT_BUILT_BY_USERS = "Episode Fragment Run Runs Context HostedVectorEnv EnvBatch Export"


def row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def with_code(text):
    return re.sub(r"--[a-z-]+|file\.py:\w+|'\S+'", r"`\g<0>`", text)


def options_page():
    for config in CONFIGS:
        rows = [row("Option", "Meaning"), "|---|---|"]
        for each in config.options:
            names = [] if "python only" in each.tags else [f"{each.flag} {each.metavar}".strip()]
            if not names or each.flag.partition("/")[0] != "--" + each.name.replace("_", "-"):
                names.append(f"{each.name}=")
            sentences = [with_code(each.help)]
            if each.default_text:
                sentences.append(f"Default: {each.default_text}.")
            if "rollout only" in each.tags:
                sentences.append("Only in a `Rollout`.")
            if "run only" in each.tags:
                sentences.append("Not in a `Rollout`.")
            rows.append(row(", ".join(f"`{name}`" for name in names), " ".join(sentences)))
        yield f"## {config.heading}\n\n" + "\n".join(rows)


def commands_page():
    """A flag that several commands have with one meaning is listed once."""
    listed = {each.help for each in OPTIONS.values()}
    for name, command in main.commands.items():
        context = click.Context(command)
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        yield f"## {name}\n\n`rollcast {usage}`: {with_code(' '.join(command.help.split()))}"
        flags = [each for each in command.params if isinstance(each, click.Option)]
        own = [each for each in flags if not each.help.startswith(tuple(listed))]
        listed |= {each.help for each in own}
        records = (each.get_help_record(context) for each in own)
        if lines := [f"- `{flag}`: {with_code(' '.join(text.split()))}" for flag, text in records]:
            yield "\n".join(lines)


def signature(function):
    """With no annotations, which an editor shows."""
    whole = inspect.signature(function)
    kept = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(kept)).replace("<factory>", "{}")


def described(value):
    """Its docstring as Markdown, without the keywords, which have a page of their own."""
    text = inspect.cleandoc(value.__doc__).partition("\n\nKeywords:")[0]
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Raises):\n", "", text).replace("Returns:\n    ", "Returns: ")
    return re.sub(r"(?m)^    (\**\w+)(?: \(\w+\))?:", r"- `\1`:", text)


def members(name, kind):
    for member_name, member in vars(kind).items():
        is_shown = (
            member_name in MEMBERS[name].split() if name in MEMBERS else not re.match("_(?!_call__)", member_name)
        )
        if is_shown and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__:
            call = signature(member) if inspect.isfunction(member) else ""
            text = re.sub(r"\n+(?!\n*- )", " ", described(member))
            yield f"- `{member_name}{call}`: " + re.sub(r"\n+- ", "\n    - ", text)


def entry(name, value):
    yield f"### {name}"
    if not (name in NOT_BUILT_BY_USERS.split() or (inspect.isclass(value) and issubclass(value, dict | Exception))):
        yield f"`rollcast.{name}{signature(value)}`"
    yield described(value)
    if inspect.isclass(value) and issubclass(value, dict):
        yield "Keys: " + ", ".join(f"`{key}`" for key in keys(value)) + "."
    elif inspect.isclass(value) and (lines := list(members(name, value))):
        yield "\n".join(lines)


def keys(result):
    properties = [name.rstrip("_") for name, member in vars(result).items() if isinstance(member, property)]
    return [*properties, *result.__annotations__]


def python_page():
    for subject, names in SUBJECTS.items():
        yield f"## {subject}"
        for name in names.split():
            yield from entry(name, getattr(rollcast, name))
        if subject == "Running":
            yield from entry("sb3.EvalCallback", EvalCallback)


def sources():
    pages = {"options.md": options_page(), "commands.md": commands_page(), "python.md": python_page()}
    return {
        DOCS / name: "\n\n".join([(DOCS / name).read_text().partition("\n## ")[0].strip(), *parts]) + "\n"
        for name, parts in pages.items()
    }


if __name__ == "__main__":
    for path, text in sources().items():
        path.write_text(text)
