"""The `llm` fixture. pytest loads this on every run, so it imports the lab only when asked."""

import contextlib
import inspect
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lab.pytest_plugin.fixture import Fixture, PluginSettings, Worker

_SECTION = "looplab warnings"
_OWN_FIXTURES = ("_pytest", "lab", "syrupy", "pytest_asyncio", "anyio", "xdist")  # ask no model


@dataclass
class _Test:
    """What is known of a test so far. Its verdict is taken when its teardown is over."""

    llm: "Fixture | None" = None
    has_failed: bool = False  # in any phase or subtest. A skip counts too: it did not pass.
    may_ask_in_teardown: bool = False
    said: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # for the next report
    warnings: list[str] = field(default_factory=list)


_WORKER = pytest.StashKey["Worker"]()
_TEST = pytest.StashKey[_Test]()
_IS_POINTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest refuses one module under two names: the entry point's, and its own in `pytest_plugins`.
    for name in ("looplab", __name__):
        if not pluginmanager.has_plugin(name):
            pluginmanager.set_blocked(name)
    parser.addoption(
        "--lab-record",
        action="append",
        default=[],
        metavar="[DIALECT=]URL",
        help="make llm.replay() record afresh from this upstream",
    )
    for name, text in (
        ("--lab-update", "make llm.replay() accept changed requests, and keep the replies"),
        ("--lab-keep-going", "make llm.replay() go on after a miss, to show every difference"),
    ):
        parser.addoption(name, action="store_true", help=text)
    for name, text in (
        ("lab_env", "point the base URLs at the lab before collection"),
        ("lab_strict", "all that a script holds must be played"),
    ):
        parser.addini(name, text, type="bool", default=False)
    parser.addini("lab_vendors", "also point these at the lab: azure, gemini, converse", "args")
    parser.addini("lab_cases", "run each case file in these folders as a test", "paths")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # This early, because a conftest.py may import the module that makes the client.
    pytest_configure(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("lab_env") and not config.stash.get(_IS_POINTED, False):
        config.stash[_IS_POINTED] = True
        worker = _worker(config)
        config.add_cleanup(worker.point_at(worker.server.root, _settings(config)).undo)


def pytest_sessionstart(session: pytest.Session) -> None:
    if folders := session.config.getini("lab_cases"):
        from lab.pytest_plugin.cases import CaseCollector

        session.config.pluginmanager.register(CaseCollector(session.config, folders))


def _settings(config: pytest.Config) -> "PluginSettings":
    from lab.pytest_plugin.fixture import PluginSettings

    # Which of these has the options depends on how early the plugin was loaded.
    given = vars(config.known_args_namespace) | {k: v for k, v in vars(config.option).items() if v}
    return PluginSettings(
        given.get("lab_record") or (),
        config.getini("lab_strict"),
        config.getini("lab_vendors"),
        bool(given.get("lab_update")),
        bool(given.get("lab_keep_going")),
    )


def _worker(config: pytest.Config) -> "Worker":
    if _WORKER not in config.stash:
        from lab.pytest_plugin.fixture import Worker

        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        config.stash[_WORKER] = Worker(cleanup)
    return config.stash[_WORKER]


@pytest.fixture
def llm(request: pytest.FixtureRequest) -> Iterator["Fixture"]:
    """A local LLM provider: call llm.script(...) or llm.replay(...), then run the agent."""
    provider = _worker(request.config).begin(request.node.nodeid, _settings(request.config))
    request.node.stash.setdefault(_TEST, _Test()).llm = provider
    yield provider
    provider._reassert_variables()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[object]", request: pytest.FixtureRequest
) -> None:
    if fixturedef.scope != "function":
        return
    if _TEST not in request.node.stash:
        request.node.stash[_TEST] = test = _Test()
        # Added before any fixture's own, so it runs after the teardown of them all.
        request.node.addfinalizer(lambda: test.llm._restore_variables() if test.llm else None)
    function = inspect.unwrap(fixturedef.func)
    yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    is_own = (function.__module__ or "").partition(".")[0] in _OWN_FIXTURES
    if (yields or "request" in fixturedef.argnames) and not is_own:
        request.node.stash[_TEST].may_ask_in_teardown = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fails the test itself for what is already certain, so that it does not show as an error."""
    has_raised = True
    try:
        yield
        has_raised = False
    finally:
        test = item.stash.get(_TEST, None)
        if test and test.llm:
            problems = test.llm._problems(is_final=not test.may_ask_in_teardown)
            _fail_or_note(test, problems, has_raised or test.has_failed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    has_raised = True
    try:
        yield
        has_raised = False
    finally:
        test = item.stash.get(_TEST, None)
        if test and test.llm:
            has_failed = has_raised or test.has_failed
            problems, notes = test.llm._close(passed=not has_failed)
            test.warnings = test.llm._all_warnings() + notes
            test.llm = None
            _fail_or_note(test, problems, has_failed)


def _fail_or_note(test: _Test, problems: list[str], has_failed: bool) -> None:
    from lab.trace.views.summary import printable

    lines = [printable(f"looplab: {each}") for each in problems if each not in test.said]
    test.said.update(problems)
    if lines and not has_failed:
        pytest.fail("\n".join(lines), pytrace=False)
    test.notes += lines


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    test = item.stash.get(_TEST, None)
    if test is None:
        return report
    test.has_failed = test.has_failed or not report.passed
    if report.when == "teardown":
        del item.stash[_TEST]  # a plugin may run the test again
    if test.llm or test.notes or test.warnings:
        _annotate(report, test)
    return report


def _annotate(report: pytest.TestReport, test: _Test) -> None:
    from lab.trace.views.summary import printable

    add_section = getattr(report.longrepr, "addsection", None)
    if report.failed and add_section:
        so_far = (
            [f"looplab: {e}" for e in test.llm.errors if e not in test.said] if test.llm else []
        )
        warnings = test.llm.warnings if test.llm else test.warnings
        lines = [*test.notes, *so_far, *(f"looplab warning: {each}" for each in warnings)]
        test.said.update(test.llm.errors if test.llm else ())
        test.notes = []
        if lines:
            add_section("looplab", printable("\n".join(lines)))
    if report.when == "teardown" and (test.notes or test.warnings):
        report.sections.append((_SECTION, printable("\n".join(test.notes + test.warnings))))


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    found = [
        f"{report.nodeid}: {line}"
        for reports in terminalreporter.stats.values()
        for report in reports
        for title, text in getattr(report, "sections", ())
        if title == _SECTION
        for line in text.split("\n")
    ]
    if found:
        terminalreporter.write_sep("=", _SECTION, yellow=True)
        terminalreporter.write_line("\n".join(found))
