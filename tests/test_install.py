import json
import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.checking.agents import write
from tests.checking.test_own_tools import WRITES, other_pythons, paying, twice
from tests.kit import ROOT


@pytest.mark.long
def test_the_wheel_holds_all_that_the_command_needs(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {
            "lab",
            "looplab",
        }
    code = "import lab.cli, lab.studies.ablation.study as s; assert 'site' in lab.__file__ and s.load_study(None); lab.cli.main()"
    arguments = ["tables", "plan", "acceptance", "handoff", "--json", "--html", "t.html"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    ran = subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True)
    assert [rows[-1]["status"] for rows in json.loads(ran.stdout).values()] == ["completed"] * 3

    command = [*paying(python=[other_pythons()[0]]), "retries"]
    words = ["explore", write("s.yaml", WRITES), "--fault", "lost_reply", "--json", "--", *command]
    ran = subprocess.run([sys.executable, "-c", code, *words], env=env, capture_output=True)
    assert twice(json.loads(ran.stdout)["findings"])
