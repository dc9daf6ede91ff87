"""The explorer's page: which fault at which step broke which rule."""

from lab.report.exploration import Exploration


def page(found: Exploration, command: str) -> str:
    return ""
