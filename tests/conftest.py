import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from lab.provider.server import Server
from lab.studies.tables.context import ExperimentContext

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("LAB_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.kit")
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # likewise under nohup


@pytest.fixture(autouse=True)
def _apart_from_the_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.with_name(f"{tmp_path.name}-state")))
    for name in list(os.environ):
        if name.startswith(
            ("LLM_", "OPENAI_", "ANTHROPIC_", "AZURE_", "GOOGLE_", "GEMINI_", "AWS_")
        ) or name in ("COLUMNS", "FORCE_COLOR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def testbed(tmp_path):
    with Server() as server:
        yield ExperimentContext(server, tmp_path)


@pytest.fixture
def url(testbed):
    return testbed.server.base_url


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    """Many tests earn the plugin's warnings on purpose, so these stay out of the summary."""
    report = yield
    if report.passed:
        report.sections.clear()
    return report
