"""The manual's examples run: every `python` block, and every `$` line of a `console` block."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, cli

import rollcast
from rollcast.cli.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:python|console)")], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page):
    Path("examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks(page, "console")).splitlines():
        cli(*shlex.split(line.removeprefix("$ rollcast ")))
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(code, names)
    assert list(Path("runs").rglob("summary.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_names_every_command_option_and_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    flags = [flag for option in main.commands["run"].params for flag in option.opts if flag.startswith("--")]
    assert [name for name in (*main.commands, *flags, *rollcast.__all__) if f"`{name}" not in text] == []


def test_the_demos_controller_lands():
    summary = rollcast.run("LunarLander-v3", f"{ROOT}/examples/lander.py:Pilot", episodes=50, best=0, workers=0)
    assert summary["return"]["mean"] > 250
