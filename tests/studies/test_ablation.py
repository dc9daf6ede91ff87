import json
import shutil
from pathlib import Path

import pytest

from lab import LabError
from lab.plumbing import bundle, documents
from lab.studies.ablation import figures, runner, trial
from lab.studies.ablation.study import load_study, unused_faults
from tests.kit import AGENT, lab

FOLDER = bundle.FIXTURES / "study"
BUILT_IN = documents.read(FOLDER / "study.yaml").value
TASK = {"name": "t", "task": "Go.", "grader": ["true"]}


def study(**fields):
    form = {"script": "plan", "trials": 1, "tasks": [TASK], "arms": [{"name": "a"}, {"name": "b"}]}
    Path("s.yaml").write_text(
        json.dumps(form | fields, default=float).replace("${study}/has", f"{FOLDER}/has")
    )
    return load_study(Path("s.yaml"))


def flaky_twins():
    return study(
        script=f"{FOLDER}/worker.py:respond", trials=3, chaos=0.1, tasks=BUILT_IN["tasks"][:2]
    )


def without_times(outcomes):
    return [vars(each) | {"seconds": 0, "trace": None} for each in outcomes]


@pytest.mark.parametrize(
    ("task", "lacking"),
    [
        ("flaky-reads", "retry"),
        ("long-appends", "handoff"),
        ("stale-port", "reset"),
        ("stale-version", "reset"),
        ("gap-staging", "evaluator"),
        ("done-in-part", "acceptance"),
    ],
)
def test_each_component_is_needed_by_some_task_of_the_built_in_study(task, lacking):
    loaded = load_study(None)
    [chosen] = [each for each in loaded.form.tasks if each.name == task]

    def successes(arm):
        trials = (trial.Trial(loaded.folder, loaded.arms[arm], chosen, n, 1, 0) for n in range(2))
        return sum(trial.perform(each).succeeded for each in trials)

    assert len(loaded.form.tasks) == 12
    assert successes(f"all but {lacking}") < successes("all") == 2


@pytest.mark.long
def test_identical_arms_differ_by_exactly_zero_and_dask_agrees():
    from distributed import LocalCluster

    loaded = flaky_twins()
    outcomes = runner.run(loaded, 1, None, lambda: None)
    [row] = figures.tables(loaded, outcomes)[-1].rows
    assert len({each.tokens for each in outcomes}) > 2, "the trials do vary"
    assert [value for value in list(row.values())[3:] if value not in (0, [0, 0])] == []
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        remote = runner.run(loaded, None, cluster.scheduler_address, lambda: None)
    assert without_times(remote) == without_times(outcomes)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"components": ["evaluator", "retry_policy"]}, "differ in: evaluator, retry_policy"),
        (
            {"components": ["evaluator"], "model": "x", "budget": 1},
            "evaluator, model (None and x), budget (None and 1)",
        ),
        ({"grader": ["false"]}, "grader"),
        ({"tasks": ["t"]}, "tasks"),
        ({"components": ["evalutor"]}, "Did you mean 'evaluator'"),
    ],
)
def test_an_unfair_pair_is_refused_with_its_differences(second, words):
    with pytest.raises(LabError) as raised:
        study(tasks=[TASK, TASK | {"name": "u"}], arms=[{"name": "a"}, {"name": "b", **second}])
    assert words in str(raised.value)


@pytest.mark.long
def test_any_command_is_an_arm_and_crashes_and_timeouts_count(testbed, url):
    testbed.serve("plan")
    arms = [
        {"name": "sound", "command": AGENT},
        {"name": "live", "upstream": url},
        {"name": "crash", "command": ["no-such-program"]},
        {"name": "slow", "command": ["sleep", 60], "timeout": 0.2},
        {"name": "killer", "script": "die.py:respond"},
        {"name": "wrong", "command": AGENT, "grader": ["echo no result; false"]},
    ]
    Path("die.py").write_text("import os\ndef respond(conversation): os._exit(1)")
    study(arms=arms)
    printed = json.loads(lab("ablate", "s.yaml", "--failures", "--json", "--jobs", 1).stdout)
    assert [(r["trials"], r["accepted"], r["escaped_defects"]) for r in printed["matrix"]] == [
        (1, 1, 0)
    ] * 2 + [(1, 0, 0)] * 3 + [(1, 1, 1)]
    reasons = {each["arm"]: each["reason"] for each in printed["failures"]}
    assert "still running" in reasons["slow"] and "process died" in reasons["killer"]
    assert reasons["wrong"] == "escaped defect: no result"
    assert "list_files" in lab("show", printed["failures"][-1]["trace"]).stdout


def test_the_figures_do_not_depend_on_where_the_study_is():
    loaded = load_study(None)
    [task] = [each for each in loaded.form.tasks if each.name == "done-in-part"]
    moved = shutil.copytree(FOLDER, Path("a/much/longer/path/than/before").absolute())
    here, there = (
        trial.perform(trial.Trial(each, loaded.arms["all"], task, 0, 1, 0))
        for each in (FOLDER, moved)
    )
    assert here.tokens == there.tokens and there.succeeded


def test_the_interval_resamples_tasks():
    assert figures.interval([1, 0, 0, 0], 0) == [0, 0.75]
    assert figures.interval([1], 0) is None


@pytest.mark.parametrize(
    ("fields", "unused"),
    [
        ({"upstream": "http://127.0.0.1:9/v1", "chaos": 0.1}, "`chaos`"),
        ({"command": ["true"], "tasks": [TASK | {"flaky": {"read_file": 0.5}}]}, "`flaky`"),
        ({"upstream": "http://127.0.0.1:9/v1", "command": ["true"]}, None),
        ({"chaos": 0.1, "tasks": [TASK | {"flaky": {"read_file": 0.5}}]}, None),
    ],
)
def test_a_fault_that_cannot_reach_an_arm_is_warned_of(fields, unused):
    warnings = list(unused_faults(study(**fields)))
    assert [each.split()[1] for each in warnings] == (["'a'", "'b'"] if unused else [])
    assert all(unused in each for each in warnings)
