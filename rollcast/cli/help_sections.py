"""A command whose many options are listed in sections."""

from collections.abc import Mapping, Sequence
from typing import Any

import click


class SectionedCommand(click.Command):
    """`sections` has the flags under each heading, in the order in which they are shown. `examples` end the help."""

    def __init__(self, *args: Any, sections: Mapping[str, str], examples: Sequence[str], **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._sections, self._examples = sections, examples

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(context) if isinstance(each, click.Option))
        records = {each.opts[0]: record for each in options if (record := each.get_help_record(context))}
        for heading, flags in self._sections.items():
            with formatter.section(heading):
                formatter.write_dl([records.pop(flag) for flag in flags.split()])
        with formatter.section("Other options"):
            formatter.write_dl(list(records.values()))

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            indent = " " * formatter.current_indent
            formatter.write(
                "\n".join("".join(f"{indent}{line}\n" for line in each.splitlines()) for each in self._examples)
            )
