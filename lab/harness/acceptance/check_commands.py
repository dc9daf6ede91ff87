"""Reads a check's shell command, for the files that it runs and the reports that it writes."""

import contextlib
import glob
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from lab.plumbing.jsontext import as_object, as_text, loads_or

_SHELL = re.compile(r"(ba|z|da|k)?sh")
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|ruby|perl|php|Rscript|lua")
_PACKAGE_MANAGERS = {"npm", "pnpm", "yarn"}
_TEST_RUNNERS = {"pytest", "py.test", "unittest", "bats", "rspec", "mocha", "jest", "vitest"}
# Words that come before the program that really runs.
_LEADS = re.compile(
    r"\w+=.*|-.*|\d[\d.]*[smh]?|[!{]|if|then|else|elif|do|while|until|exec|command|time|timeout"
    r"|nice|nohup|xargs|xvfb-run|uv|uvx|poetry|pipenv|pdm|hatch|coverage|npx|bundle|run"
    r"|>|(SIG)?(KILL|TERM|INT)"
)
_TAKES_A_VALUE = {"-W", "-X", "-o", "-O", "--with", "--require", "--import", ">"}
_TAKES_A_VALUE |= {"--test-reporter", "--test-reporter-destination", "--test-name-pattern"}
_CONFIG_FLAGS = {"-c", "--config", "--config-file", "--rcfile", "--makefile", "--require"}
_REPORT_FLAG = re.compile(r">|-.*(junit|report|output|log-file).*")
_VARIABLE = re.compile(r"\$(\w+|\{[^}]*\})")
# With these, an interpreter only parses its script, which is then the work under test.
_SYNTAX_FLAGS = {"node": ("--check", "-c"), "ruby": ("-c",), "perl": ("-c",), "php": ("-l",)}
_NAMED_AS_A_CHECK = re.compile("check|verif|test|lint|valid|grade", re.IGNORECASE)
_SCRIPT_BYTES = 100_000


@dataclass
class CheckUsage:
    """What the checks use and write. Paths are relative to the workspace."""

    needs: list[str] = field(default_factory=list)  # without which it cannot even start
    files: set[str] = field(default_factory=set)  # its scripts and configuration
    programs: set[str] = field(default_factory=set)
    reports: set[str] = field(default_factory=set)
    package_scripts: set[tuple[Path, str]] = field(default_factory=set)  # they may call each other
    import_folders: set[str] = field(default_factory=lambda: {"."})


def usage(root: Path, commands: tuple[str, ...]) -> CheckUsage:
    found = CheckUsage()
    for command in commands:
        _Reader(root, found, root).read(command)
    return found


@dataclass
class _Reader:
    root: Path
    found: CheckUsage
    folder: Path  # follows `cd`
    is_nested: bool = False  # inside a script, which may well run the code under test

    def read(self, text: str) -> None:
        for line in text.replace("\\\n", " ").splitlines():
            lexer = shlex.shlex(
                line.strip().lstrip("@+-"), posix=True, punctuation_chars="();<>|&`"
            )
            lexer.whitespace_split = True
            with contextlib.suppress(ValueError):  # an open quote
                self._line(list(lexer))

    def _line(self, tokens: list[str]) -> None:
        words: list[str] = []
        for token in [*tokens, ";"]:
            if token.strip("();|&`"):
                words.append(token)
                continue
            self._command(words)
            if words and _SHELL.fullmatch(words[-1]):  # as in `cat check.sh | sh`
                self.found.files |= {self._name(word) for word in tokens if word.endswith("sh")}
            words = []

    def _command(self, words: list[str]) -> None:
        self._options(words)
        while words and _LEADS.fullmatch(words[0]):
            words = words[2 if words[0] in _TAKES_A_VALUE else 1 :]
        if not words:
            return
        name, arguments = os.path.basename(words[0]), words[1:]
        if name == "env":
            self._env(arguments)
            return
        operands = [word for word in arguments if not word.startswith("-")]
        self.found.programs.add(name)
        if name in ("cd", "pushd") and operands:
            self.folder = self.root / self._name(operands[0])
            self.found.import_folders.add(self._name("."))
        elif name in (".", "source") and operands:
            self._script(operands[0], is_sourced=True)
        elif _SHELL.fullmatch(name):
            if arguments[:1] != ["-n"]:
                self._interpreted(arguments, is_shell=True)
        elif _INTERPRETER.fullmatch(name):
            if not (arguments and arguments[0] in _SYNTAX_FLAGS.get(name, ())):
                self._interpreted(arguments, is_shell=False)
        elif _VARIABLE.fullmatch(name):  # `$PYTHON check.py`, but not `$CC main.c`
            if _INTERPRETER.search(name.lower()):
                self._interpreted(arguments, is_shell=False)
        elif name in _PACKAGE_MANAGERS:
            self._package_scripts(operands)
        elif name in _TEST_RUNNERS:
            self._tests(name, operands)
        elif name in ("make", "gmake"):
            self._make(arguments)
        elif "/" in words[0] or name.endswith(".py"):
            self._script(words[0])
        if program := shutil.which(words[0]):
            self.found.files.add(self._name(program))

    def _env(self, words: list[str]) -> None:
        """`env -C DIR` changes the folder for its own command only."""
        inner = replace(self)
        while words and words[0].startswith("-"):
            flag, *words = words
            if flag in ("-C", "--chdir", "-u", "--unset") and words:
                value, *words = words
            else:
                value = flag.removeprefix("--chdir=").removeprefix("-C")
            if flag.startswith(("-C", "--chdir")):
                inner.folder = self.root / self._name(value)
                self.found.import_folders.add(self._name(value))
        inner._command(words)

    def _options(self, words: list[str]) -> None:
        split = [part for word in words for part in word.split("=", 1)]
        for flag, value in pairwise(split):
            if flag in _CONFIG_FLAGS and "." in value and os.path.isfile(self.folder / value):
                if flag != "-c" or not value.endswith((".c", ".cpp")):
                    self.found.files.add(self._name(value))
            elif flag == "PYTHONPATH":
                self.found.import_folders |= set(map(self._name, value.split(":")))
            elif _REPORT_FLAG.fullmatch(flag):
                self.found.reports.add(self._name(value))

    def _interpreted(self, arguments: list[str], is_shell: bool) -> None:
        words, subcommands = iter(arguments), () if is_shell else ("run", "test")
        runs_each = False  # every operand is a test, as after `node --test` and `deno test`
        for word in words:
            runs_each = runs_each or (word in ("--test", "test") and not is_shell)
            if is_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
                return self.read(next(words, ""))
            if not is_shell and word in ("-c", "-e", "-p", "--eval"):
                return None
            if not is_shell and (module := re.fullmatch(r"-[A-Za-z]*?m([\w.]*)", word)):
                name = module[1] or next(words, "")
                self._module(name)
                return self._command([name, *words])
            if word in _TAKES_A_VALUE or (is_shell and re.fullmatch(r"-[a-z]+o", word)):
                next(words, None)
            elif not word.startswith(("-", "+", "<")) and word not in subcommands:
                self._script(word)
                if not runs_each:
                    break
        return None

    def _script(self, word: str, is_sourced: bool = False) -> None:
        name = self._name(word)
        if "*" in word:
            for match in glob.glob(word, root_dir=self.folder):
                if "*" not in match:
                    self._script(match, is_sourced)
            return
        if self.is_nested and not (is_sourced or _NAMED_AS_A_CHECK.search(name)):
            return
        if not self.is_nested and re.fullmatch(r"[\w ./-]+", word):
            self.found.needs.append(name)
        self.found.import_folders.add(os.path.dirname(name) or ".")
        self._follow(name)

    def _follow(self, name: str) -> None:
        """Keeps a script, and the scripts that it goes on to run."""
        if name not in self.found.files:
            self.found.files.add(name)
            if os.path.isfile(path := self.root / name) and not name.endswith((".py", ".js")):
                with contextlib.suppress(OSError), path.open(errors="replace") as file:
                    text = file.read(_SCRIPT_BYTES)
                    if "\0" not in text:
                        replace(self, is_nested=True).read(text)

    def _module(self, dotted: str) -> None:
        if self.is_nested and not _NAMED_AS_A_CHECK.search(dotted):
            return
        for folder in self.found.import_folders:
            for ending in (".py", ".pyc", "/__main__.py", "/__init__.py"):
                self.found.files.add(
                    os.path.normpath(f"{folder}/{dotted.replace('.', '/')}{ending}")
                )

    def _tests(self, runner: str, operands: list[str]) -> None:
        for word in (operand.partition("::")[0] for operand in operands):
            if re.fullmatch(r"[\w ./*-]+\.(py|[cm]?[jt]sx?|rb|bats)", word):
                self._script(word)
            elif runner == "unittest" and word != "discover":
                self._module(word.partition(".")[0])

    def _package_scripts(self, operands: list[str]) -> None:
        """`npm test` and `npm run NAME` run commands that package.json holds."""
        with contextlib.suppress(OSError):
            package = as_object(loads_or((self.folder / "package.json").read_bytes(), None))
            for name, command in as_object(package.get("scripts")).items():
                is_run = any(name in (each, f"pre{each}", f"post{each}") for each in operands)
                if is_run and (self.folder, name) not in self.found.package_scripts:
                    self.found.package_scripts.add((self.folder, name))
                    replace(self, is_nested=True).read(as_text(command))

    def _make(self, arguments: list[str]) -> None:
        given = dict(pairwise(arguments))
        inner = _Reader(self.root, self.found, self.root / self._name(given.get("-C", ".")))
        inner._follow(inner._name(given.get("-f", "Makefile")))

    def _name(self, word: str) -> str:
        here = re.sub(r"^(\$\{?PWD\}?|\$\(pwd\)|\$\(dirname .*\))/", "", word)
        return os.path.relpath(self.folder / here, self.root)
