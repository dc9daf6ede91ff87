"""Collects each case file in the folders of `lab_cases` as a test."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from lab.checking import cases
from lab.errors import LabError


class CaseCollector:
    """A plugin, which is loaded only if the option is set."""

    def __init__(self, config: pytest.Config, folders: list[Path]) -> None:
        self._folders = [each.resolve() for each in folders]
        is_whole_suite = config.invocation_params.dir == config.rootpath
        if config.args_source is config.ArgsSource.ARGS or not is_whole_suite:
            return
        for folder in self._folders:
            try:
                if not folder.exists():
                    raise LabError(f"{folder} does not exist")
                cases.paths_in(folder)
            except LabError as error:
                raise pytest.UsageError(f"{config.inipath}: lab_cases: {error}") from None
            searched = (Path(each).resolve() for each in config.args)
            if not any(map(folder.is_relative_to, searched)) or folder.name.startswith("."):
                config.args.append(str(folder))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> "CaseFile | None":
        is_listed = any(map(file_path.resolve().is_relative_to, self._folders))
        is_case = is_listed and cases.is_case_file(file_path)
        return CaseFile.from_parent(parent, path=file_path) if is_case else None


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield CaseItem.from_parent(self, name="case")


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        # A case's `python` is the one that runs the tests, also if its folder was never activated.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        file = os.path.relpath(self.path, self.config.rootpath)
        ran = subprocess.run(
            [sys.executable, "-m", "lab", "explore", "--case", file],
            cwd=self.config.rootpath,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if ran.returncode:
            pytest.fail(ran.stdout, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.path.name
