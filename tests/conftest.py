import os

import pytest
from hypothesis import HealthCheck, settings

from lab.experiments.rig import Rig
from lab.provider.server import Server
from lab.provider.session import idle_site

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


@pytest.fixture(autouse=True)
def _apart_from_the_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.with_name(f"{tmp_path.name}-state")))
    for name in list(os.environ):
        if name.startswith(("LLM_", "OPENAI_", "ANTHROPIC_")) or name in ("COLUMNS", "FORCE_COLOR"):
            monkeypatch.delenv(name)


@pytest.fixture
def rig(tmp_path):
    with Server(idle_site()) as server:
        yield Rig(server, tmp_path)


@pytest.fixture
def url(rig):
    return rig.server.base_url
