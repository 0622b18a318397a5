"""The manual's examples run, and print what the manual says that they print.

A block with a title is a file that the reader saves. In a `console` block, a line with `$` is a command, and the lines
below it are from its output. A `text` block right after a `python` block is from that one's output.
"""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli, command
from processes import wait_until

import rollcast
from rollcast.cli.main import main
from rollcast.cli.playing import EXAMPLES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'```(\w+)(?: title="(.*?)")?\n(.*?)```(?:\n\n```text\n(.*?)```)?', re.S)


def shape(line):
    """Numbers vary with the machine and the versions. So do paths."""
    return re.sub(r"[-+]?\d[\d,.]*(e[-+]\d+)?", "#", " ".join(re.sub(r'File ".*/', 'File "', line).split()))


def assert_printed(shown, printed):
    assert {shape(line) for line in shown.splitlines() if line.strip() not in ("", "...")} <= set(
        map(shape, printed.splitlines())
    ), printed


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def run_console(text, stack):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for part in text.replace("\\\n", "").replace("8000", str(port)).split("$ ")[1:]:
        line, _, shown = part.partition("\n")
        program, *words = shlex.split(line)
        arguments = command(*words) if program == "rollcast" else [sys.executable, *words]
        if arguments[-1] == "&":
            stack.callback(stack.enter_context(subprocess.Popen(arguments[:-1])).kill)
            wait_until(lambda: is_listening(port))
            continue
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert done.returncode == int("\nErrors " in shown), done.stdout + done.stderr
        assert_printed(shown, done.stdout.replace(f"{ROOT}/", ""))  # `examples` is a link here


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python|console)", page.read_text())],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
@pytest.mark.slow
def test_examples_run(page, capsys):
    Path("examples").symlink_to(ROOT / "examples")
    names = {"__name__": "__main__"}
    with contextlib.ExitStack() as stack:
        for language, title, text, shown in BLOCK.findall(page.read_text()):
            if title:
                Path(title).write_text(text)
            elif language == "console":
                run_console(text, stack)
            elif language == "python":
                exec(text, names)
                assert_printed(shown, capsys.readouterr().out)
    assert list(Path("runs").rglob("summary.json"))


def test_the_reference_names_every_command_and_public_name():
    commands, python = ((ROOT / f"docs/{name}.md").read_text() for name in ("commands", "python"))
    assert [name for name in main.commands if f"\n## {name}\n" not in commands] == []
    assert [name for name in rollcast.__all__ if f"\n### {name}\n" not in python] == []


def test_the_help_of_run_has_sections_and_ends_with_examples_that_parse():
    text = cli("run", "--help").stdout
    assert re.search(r"\nCommon options:\n  --policy ", text)
    assert re.search(r"\nOther options:\n  -h, --help .*\n\nExamples:\n", text)  # so every flag has its section
    assert text.split()[-3:] == EXAMPLES[-1].split()[-3:]
    for example in EXAMPLES:
        _, name, *words = shlex.split(example, comments=True)
        assert main.commands[name].make_context(name, words).params["policies"]


def test_the_demos_controller_lands():
    summary = rollcast.run("LunarLander-v3", f"{ROOT}/examples/lander.py:Pilot", episodes=50, best=0, workers=0)
    assert summary["return"]["mean"] > 250
