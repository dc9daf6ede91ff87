"""Prints the requirements of `make test-lowest`: each dependency at its declared lower bound."""

import re
import tomllib
from pathlib import Path

FOR_THE_TESTS = ("anthropic", "hypothesis", "openai", "pytest-asyncio")


def requirements():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in project["dependencies"] + extras["pytest"] + extras["mcp"]:
        if ">=" not in requirement.partition(";")[0]:
            raise SystemExit(f"pyproject.toml gives no lower bound for {requirement}")
        yield requirement.replace(">=", "==", 1)
    yield from (each for each in extras["dev"] if re.match(r"[\w-]+", each)[0] in FOR_THE_TESTS)


if __name__ == "__main__":
    print("\n".join(requirements()))
