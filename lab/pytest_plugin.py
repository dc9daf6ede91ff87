"""The `llm` fixture. pytest loads this on every run, so it imports the lab only when asked."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lab.provider.fixture import Fixture, Worker

_WORKER = pytest.StashKey["Worker"]()
_LLM = pytest.StashKey["Fixture"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--lab-record",
        action="append",
        default=[],
        metavar="[DIALECT=]URL",
        help="make llm.replay() record afresh from this upstream",
    )
    parser.addini(
        "lab_env", "point the base URLs at the lab before collection", type="bool", default=False
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # This early, because a conftest.py may import the module that makes the client.
    if early_config.getini("lab_env"):
        _worker(early_config, point_now=True)


def _worker(config: pytest.Config, point_now: bool = False) -> "Worker":
    if _WORKER not in config.stash:
        from lab.provider.fixture import Worker

        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        worker = config.stash[_WORKER] = Worker(config.known_args_namespace.lab_record, cleanup)
        if point_now:
            cleanup.enter_context(worker.pointed_at())
    return config.stash[_WORKER]


@pytest.fixture
def llm(request: pytest.FixtureRequest) -> Iterator["Fixture"]:
    """A local LLM provider: call llm.script(...) or llm.replay(...), then run the agent."""
    with _worker(request.config).for_test() as provider:
        request.node.stash[_LLM] = provider
        yield provider
        del request.node.stash[_LLM]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    provider = item.stash.get(_LLM, None)
    if provider is None:
        return (yield)
    try:
        yield
    except Exception as error:
        for note in _notes(provider, provider.verdict(passed=False)):
            error.add_note(note)
        raise
    if problems := provider.verdict(passed=True):
        pytest.fail("\n".join(_notes(provider, problems)), pytrace=False)
    return None


def _notes(provider: "Fixture", problems: list[str]) -> list[str]:
    from lab.trace.summary import printable

    notes = [f"looplab: {problem}" for problem in problems]
    notes += [f"looplab warning: {warning}" for warning in provider.warnings]
    return [printable(note) for note in notes]
