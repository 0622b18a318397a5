"""For MkDocs: makes the README the home page, takes in the examples, and adds the commands' help texts.

The pages' links are written for the repository, so that they also work where it is browsed.
"""

import posixpath
import re
from pathlib import Path

import click
from mkdocs.structure.files import File

from rollcast.cli.main import main

ROOT = Path(__file__).parents[1]
HELP_MARK = re.compile(r"<!-- The built manual has .*? -->")


def site_path(path):
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files, config):
    examples = [path for path in (ROOT / "examples").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "cluster.yaml", *examples):
        files.append(File.generated(config, site_path(path.relative_to(ROOT).as_posix()), abs_src_path=str(path)))
    return files


def help_texts():
    program = click.Context(main, info_name="rollcast", terminal_width=100)
    for name, command in main.commands.items():
        yield f"### rollcast {name}\n\n```text\n{command.get_help(click.Context(command, program, name))}\n```\n"


def on_page_markdown(markdown, page, config, files):
    folder = Path(page.file.abs_src_path).relative_to(ROOT).parent.as_posix()

    def relinked(link):
        target = site_path(posixpath.normpath(posixpath.join(folder, link[1])))
        return "](" + posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    markdown = re.sub(r"\]\((?!https:)([^)#]+)", relinked, markdown)
    return HELP_MARK.sub(lambda _: "\n".join(help_texts()), markdown)
