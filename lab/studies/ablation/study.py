"""A study as it is written, and the rule that keeps its pairs fair."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from lab.errors import LabError, unknown
from lab.plumbing import bundle, documents
from lab.plumbing.documents import Document
from lab.provider.proxied import upstreams
from lab.script import load

Component = Literal[
    "retry_policy", "progress_handoff", "context_reset", "evaluator", "fail_closed_acceptance"
]
Name = Annotated[str, Meta(pattern=r"^\w[\w .,+-]{0,63}$")]
Rate = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[int, Meta(ge=1)]
Commands = list[Annotated[str, Meta(pattern=r"\S")]]
_MOST_TRIALS = 100_000


class Task(Struct, forbid_unknown_fields=True):
    name: Name
    task: str
    workspace: str | None = None  # a folder, copied for each trial
    files: dict[str, str] = {}  # written over that copy
    checks: Commands = []  # what the harness may run before it accepts
    grader: Commands = []  # run afterwards, unseen; the checks, if there is none
    script: str | None = None
    flaky: dict[Literal["list_files", "read_file", "write_file"], Rate] = {}
    context_limit: Positive | None = None


class Conditions(Struct, forbid_unknown_fields=True, kw_only=True):
    """What a study sets for all arms. An arm may set its own, but then it pairs with no other."""

    script: str | None = None
    upstream: str | None = None
    model: str | None = None
    max_turns: Positive | None = None
    budget: Decimal | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    command: Annotated[list[str | int], Meta(min_length=1)] | None = None
    grader: Commands | None = None

    def __post_init__(self) -> None:
        if self.budget is not None and not (self.budget.is_finite() and self.budget >= 0):
            raise ValueError("a budget is an amount in dollars")


class Arm(Conditions, kw_only=True):
    name: Name
    components: list[Component] = []
    tasks: list[str] | None = None


class StudyForm(Conditions, kw_only=True):
    tasks: Annotated[list[Task], Meta(min_length=1)]
    arms: Annotated[list[Arm], Meta(min_length=1)]
    pairs: list[tuple[str, str]] | None = None
    description: str = ""
    trials: Positive = 5
    seed: int = 0
    chaos: Rate = 0


@dataclass(frozen=True)
class Study:
    folder: Path
    form: StudyForm
    arms: dict[str, Arm]  # with the study's conditions filled in
    pairs: list[tuple[Arm, Arm]]  # without the component, and with it

    def tasks_of(self, arm: Arm) -> list[Task]:
        return [task for task in self.form.tasks if task.name in (arm.tasks or ())]

    @property
    def size(self) -> int:
        return self.form.trials * sum(len(self.tasks_of(arm)) for arm in self.arms.values())


def load_study(path: Path | None) -> Study:
    path = path or bundle.FIXTURES / "study" / "study.yaml"
    document = documents.read(path)
    form = document.convert(StudyForm)
    folder = path.absolute().parent
    for key, listed in (("tasks", form.tasks), ("arms", form.arms)):
        names = [each.name for each in listed]
        for index, name in enumerate(names):
            if names.index(name) < index:
                raise document.error((key, index), f"the name {name!r} is used twice")
    if math.prod([form.trials, len(form.tasks), len(form.arms)]) > _MOST_TRIALS:
        raise document.error(("trials",), f"that makes more than {_MOST_TRIALS:,} trials")
    arms = {arm.name: _with_conditions(arm, form) for arm in form.arms}
    study = Study(folder, form, arms, _pairs(document, form, arms))
    for index, task in enumerate(form.tasks):
        _check_task(document, index, task, folder)
    for index, arm in enumerate(arms.values()):
        try:
            _check_arm(study, arm)
        except LabError as error:
            raise document.error(("arms", index), f"arm {arm.name!r}: {error}") from None
    return study


def _with_conditions(arm: Arm, form: StudyForm) -> Arm:
    unset = [key for key in Conditions.__struct_fields__ if getattr(arm, key) is None]
    tasks = sorted({*(arm.tasks or [task.name for task in form.tasks])})
    return msgspec.structs.replace(arm, tasks=tasks, **{key: getattr(form, key) for key in unset})


def _check_task(document: Document, index: int, task: Task, folder: Path) -> None:
    if task.workspace and not (folder / task.workspace).is_dir():
        raise document.error(("tasks", index, "workspace"), f"no folder {folder / task.workspace}")
    for name in task.files:
        if not name or name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise document.error(("tasks", index, "files", name), "a file must be in the workspace")


def _check_arm(study: Study, arm: Arm) -> None:
    names = [task.name for task in study.form.tasks]
    for name in arm.tasks or ():
        if name not in names:
            raise LabError(unknown("task", name, names))
    tasks = study.tasks_of(arm)
    for task in tasks:
        if not (arm.grader or task.grader or task.checks):
            raise LabError(f"task {task.name!r} has no `checks` and no `grader` to judge it by")
        if not (arm.upstream or task.script or arm.script):
            raise LabError(f"task {task.name!r} needs a `script`, or an `upstream` to ask")
    if arm.upstream:
        upstreams([arm.upstream])
    else:
        for script in {task.script or arm.script or "" for task in tasks}:
            load.load(load.anchored(script, study.folder))


def unused_faults(study: Study) -> Iterator[str]:
    """A warning for each arm that cannot be given the faults that the study asks for."""
    for arm in study.arms.values():
        if arm.upstream and study.form.chaos:
            yield f"arm {arm.name!r} asks an upstream, so `chaos` does not reach it"
        if arm.command and any(task.flaky for task in study.tasks_of(arm)):
            yield f"arm {arm.name!r} has tools of its own, so `flaky` does not reach it"


def _differences(a: Arm, b: Arm) -> tuple[list[str], list[str]]:
    """The components in which two arms differ, and all else in which they do."""
    others = [
        f"{key} ({getattr(a, key)} and {getattr(b, key)})"
        for key in (*Conditions.__struct_fields__, "tasks")
        if getattr(a, key) != getattr(b, key)
    ]
    return sorted({*a.components} ^ {*b.components}), others


def _pairs(document: Document, form: StudyForm, arms: dict[str, Arm]) -> list[tuple[Arm, Arm]]:
    # Two arms are a pair without saying so, and get the same scrutiny.
    listed = [(form.arms[0].name, form.arms[1].name)] if len(arms) == 2 else []
    pairs = []
    for index, names in enumerate(listed if form.pairs is None else form.pairs):
        place = ("arms",) if form.pairs is None else ("pairs", index)
        for name in names:
            if name not in arms:
                raise document.error(place, unknown("arm", name, arms))
        a, b = sorted((arms[name] for name in names), key=lambda arm: len({*arm.components}))
        components, others = _differences(a, b)
        if others or len(components) > 1:
            raise document.error(
                place,
                f"{names[0]!r} and {names[1]!r} may differ in one component and nothing else, "
                f"but they differ in: {', '.join(components + others)}",
            )
        pairs.append((a, b))
    return pairs


def component_of(pair: tuple[Arm, Arm]) -> str:
    return next(iter(_differences(*pair)[0]), "nothing")
