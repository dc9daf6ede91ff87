"""Says so when a flag is given twice, and one of its values is lost."""

import copy
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperOption

from lab.cli import flags


class Command(TyperCommand):
    """The last value wins. None is printed, since one may hold a key."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:  # typer keeps its Context private
        rest = super().parse_args(ctx, list(args))
        for flag, values in self._values(ctx, args).items():
            if len(values) > 1:
                flags.report(f"warning: {flag} was given more than once, and only the last counts")
        return rest

    def _values(self, ctx: Any, args: list[str]) -> dict[str, set[object]]:
        """Of each flag that holds one value. They come from a parser in which all may repeat."""
        options = [each for each in self.params if isinstance(each, TyperOption)]
        twin = copy.copy(self)
        twin.params = [copy.copy(each) for each in options]
        for option in twin.params:
            option.multiple = True
        given, _, _ = twin.make_parser(ctx).parse_args(list(args))
        found: defaultdict[str, set[object]] = defaultdict(set)
        for option in options:
            flag = "/".join([*option.opts, *option.secondary_opts])
            for value in given.get(option.name or "", ()):
                if not option.multiple:
                    found[flag].add(value)
                elif flag == "--upstream":  # it holds one URL for each dialect
                    dialect, named, _ = value.partition("://")[0].partition("=")
                    found[f"{flag} {dialect}=URL" if named else f"{flag} URL"].add(value)
        return found
