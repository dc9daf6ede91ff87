"""Finds a script by name, path, mapping or function, and checks it."""

import functools
import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab.billing import prices
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, Prices, Tariff, listed
from lab.errors import LabError, unknown
from lab.plumbing import bundle, documents, modules, patterns, schemas
from lab.plumbing.documents import Document, Place
from lab.plumbing.jsontext import as_object, encode
from lab.script import conditions
from lab.script.agent import AgentForm, as_many
from lab.script.faults import KILL, KINDS, OF_EMBEDDINGS, Fault, FaultOptions
from lab.script.model import CACHE_MINIMUM, Branch, CompiledStep, Script, ScriptFunction
from lab.script.schedule import Injection, Schedule
from lab.script.schema import BranchForm, CacheForm, FaultForm, Pattern, ScriptForm, Step, When
from lab.script.steps import EMBEDDINGS, StepId
from lab.script.tools import TOOL_FAULTS, ScriptedTool

ScriptSource = str | os.PathLike[str] | Mapping[str, object] | ScriptFunction
_SUFFIXES = (".yaml", ".yml", ".json")
_BY_MODEL = "by_model"
_BRANCH_NAME = r"[^\W\d][^/:\n]{0,99}"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in bundle.SCRIPTS.glob("*.yaml"))


@functools.cache
def built_in(name: str) -> Script:
    return _from_file(bundle.SCRIPTS / f"{name}.yaml")


def load(source: ScriptSource) -> Script:
    """One script. Of a folder, the first by name."""
    return load_all(source)[0]


def load_all(source: ScriptSource | Script) -> list[Script]:
    if isinstance(source, Script):
        return [source]
    if isinstance(source, Mapping):
        return [from_document(Document("script", dict(source)), "script")]
    if callable(source):
        return [_from_function(source)]
    name = os.fspath(source)
    if isinstance(source, str) and name in built_in_names():
        return [built_in(name)]
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        return [_from_function(_imported(Path(file), function))]
    if name.endswith(".py"):
        raise LabError(f"{name}: name the function too, as in {name}:respond")
    path = Path(name)
    if name and os.path.isdir(path):
        files = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES)
        if not files:
            raise LabError(f"{path}: the folder holds no .yaml file")
        return [_from_file(each) for each in files]
    if not (os.path.isfile(path) or path.suffix or os.sep in name):
        raise LabError(unknown("script", name, built_in_names()) + " Or give a file.")
    return [_from_file(path)]


def anchored(source: str, folder: Path) -> str:
    """The same script's name from any working folder."""
    return source if source in built_in_names() else str(folder.absolute() / source)


def _from_file(path: Path) -> Script:
    return from_document(documents.read(path), path.stem)


def _from_function(function: ScriptFunction) -> Script:
    name = getattr(function, "__name__", "function")
    return Script(name, _digest(name), [], function)


def _imported(path: Path, name: str) -> ScriptFunction:
    names = modules.names_in(path)
    functions: dict[str, ScriptFunction] = {k: v for k, v in names.items() if callable(v)}
    if name not in functions:
        raise LabError(f"{path}: {unknown('function', name, functions)}")
    return functions[name]


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:16]


def from_document(document: Document, name: str) -> Script:
    form = document.convert(ScriptForm)
    try:
        digest = _digest({k: v for k, v in as_object(document.value).items() if k != "agent"})
    except (TypeError, ValueError, RecursionError) as error:
        raise document.error((), f"it holds a value that is not JSON: {error}") from None
    if not (form.turns or form.branches or form.tools):
        raise document.error((), "Object missing required field `turns`")
    branches = [_branch(document, BranchForm(form.turns or []), ())]
    for index, each in enumerate(form.branches):
        _check_branch(document, each, branches[1:], ("branches", index))
        branches.append(_branch(document, each, ("branches", index)))
    if form.turns and form.branches and not form.branches[-1].when:
        raise document.error(("turns",), "never reached: the last branch has no `when`")
    minimum = form.cache.min_tokens if isinstance(form.cache, CacheForm) else CACHE_MINIMUM
    return Script(
        name,
        digest,
        branches,
        description=form.description,
        task=form.task,
        latency=form.latency,
        context_window=form.context_window,
        strict=form.strict,
        embedding_faults=_embedding_faults(document, form),
        tariff=_tariff(document, form),
        prices_by_model=form.prices == _BY_MODEL,
        cache_minimum=minimum if form.cache else None,
        tools=_tools(document, form),
        agent=checked_agent(document, form.agent or AgentForm()),
        document=document,
    )


def checked_agent(document: Document, agent: AgentForm) -> AgentForm:
    for name in as_many(agent.must_recover):
        if name not in (known := [*KINDS, *TOOL_FAULTS, KILL]):
            raise document.error(("agent", "must_recover"), unknown("fault", name, known))
    for pattern in as_many(agent.never_send):
        try:
            if patterns.compiled(pattern).search(""):
                raise ValueError("it matches any text")
        except ValueError as error:
            raise document.error(("agent", "never_send"), str(error)) from None
    return agent


def _tools(document: Document, form: ScriptForm) -> dict[str, ScriptedTool]:
    for name, tool in form.tools.items():
        if not name.strip():
            raise document.error(("tools",), "a tool needs a name")
        cause = schemas.flaw(tool.parameters) if tool.parameters else ""
        if cause or tool.schema["type"] != "object":
            cause = f"not a JSON Schema: {cause}" if cause else "its `type` must be `object`"
            raise document.error(("tools", name, "parameters"), cause)
        for key, value in (tool.annotations or {}).items():
            if key.endswith("Hint") and not isinstance(value, bool):
                raise document.error(("tools", name, "annotations", key), "it is true or false")
    return form.tools


def _embedding_faults(document: Document, form: ScriptForm) -> tuple[Fault, ...]:
    place = ("embeddings", "faults")
    faults = _faults(document, form.embeddings.faults, place) if form.embeddings else ()
    _check_for_embeddings(document, faults, place)
    return faults


def _check_for_embeddings(document: Document, faults: Sequence[Fault], place: Place) -> None:
    for fault in faults:
        if fault.name not in OF_EMBEDDINGS:
            raise document.error(place, f"{fault.name} needs a reply, so embeddings cannot have it")


def _tariff(document: Document, form: ScriptForm) -> Tariff:
    if isinstance(form.prices, tuple):
        try:
            return Tariff(Prices(*form.prices))
        except ValueError as error:
            raise document.error(("prices",), str(error)) from None
    if form.prices == _BY_MODEL:
        prices.load()
        return Tariff()
    if not isinstance(form.prices, str):
        return Tariff(form.prices or DEFAULT_PRICES)
    if tariff := listed(form.prices[:200], SCRIPT_DATE):
        return tariff
    cause = f"no prices are known for {form.prices!r}; give them as [input, cached, output]"
    raise document.error(("prices",), cause)


def _check_branch(
    document: Document, form: BranchForm, earlier: list[Branch], place: Place
) -> None:
    if form.when:
        _check_when(document, form.when, (*place, "when"))
    if earlier and not earlier[-1].when:
        raise document.error(place, "never reached: the branch before it has no `when`")
    if form.name and not re.fullmatch(_BRANCH_NAME, form.name):
        cause = "a name starts with a letter, and holds no `/` and no `:`"
        raise document.error((*place, "name"), cause)
    if form.name and any(each.name == form.name for each in earlier):
        raise document.error((*place, "name"), f"two branches are named {form.name!r}")


def _branch(document: Document, form: BranchForm, place: Place) -> Branch:
    compiled, ends, end = [], [], 0.0
    for index, step in enumerate(form.turns):
        here = (*place, "turns", index)
        if end == math.inf:
            raise document.error(here, "never reached: the step before it repeats forever")
        compiled.append(_compile_step(document, step, here))
        end += math.inf if step.repeat == "forever" else step.repeat
        ends.append(end)
    return Branch(form.when, compiled, ends, form.name, form.order == "arrival")


def _compile_step(document: Document, step: Step, place: Place) -> CompiledStep:
    if step.say is None and not step.call:
        raise document.error(place, 'a step needs `say` or `call`; for an empty reply, say: ""')
    if step.when:
        _check_when(document, step.when, (*place, "when"))
    if step.otherwise and not step.when:
        raise document.error((*place, "else"), "`else` needs a `when` beside it")
    if step.otherwise and step.otherwise.repeat != 1:
        raise document.error((*place, "else", "repeat"), "`repeat` goes beside `else`, not in it")
    if step.otherwise and step.otherwise.optional:
        raise document.error((*place, "else"), "`optional` goes beside `else`, not in it")
    calls: list[tuple[str, object]] = []
    for call in step.call if isinstance(step.call, list) else filter(None, [step.call]):
        entry = {call: None} if isinstance(call, str) else call
        if len(entry) != 1:
            cause = "a call is {name: arguments}; for parallel calls, write a list"
            raise document.error((*place, "call"), cause)
        calls += [(name, {} if args is None else args) for name, args in entry.items()]
    return CompiledStep(
        "" if step.say is None else step.say,
        calls,
        step.when,
        _compile_step(document, step.otherwise, (*place, "else")) if step.otherwise else None,
        _faults(document, step.faults, (*place, "faults")),
        step.usage,
        is_required=not step.optional and step.repeat != "forever",
        is_optional=step.optional,
        think=step.think,
        finish=step.finish,
    )


def _check_when(document: Document, when: When, place: Place) -> None:
    if not (conditions.matches(when) or when.unless):
        raise document.error(place, "it names nothing that must hold")
    for key, match in conditions.matches(when):
        if isinstance(match, Pattern):
            try:
                patterns.compiled(match.regex)
            except ValueError as error:
                raise document.error((*place, key), str(error)) from None
    if when.unless:
        _check_when(document, when.unless, (*place, "not"))


def _faults(
    document: Document, forms: list[FaultForm] | FaultForm, place: Place
) -> tuple[Fault, ...]:
    faults = []
    for index, form in enumerate(forms if isinstance(forms, list) else [forms]):
        for name, given in ({form: None} if isinstance(form, str) else form).items():
            options = given or FaultOptions()
            allowed = ("times", *KINDS[name].options, *["with"] * Fault(name).keeps_the_reply)
            for key in Fault(name, options).written_options.keys() - set(allowed):
                cause = f"{name} takes no `{key}`, only: {', '.join(allowed)}"
                raise document.error((*place, index), cause)
            shapes = [
                k for k, kind in KINDS.items() if kind.group == "variation" and kind.added_later
            ]
            for other in (each for each in options.variations or () if each not in shapes):
                raise document.error((*place, index), unknown("variation", other, shapes))
            if name == "status" and options.code is None:
                raise document.error((*place, index), "give the code: {status: {code: 418}}")
            faults.append(Fault(name, options))
    return tuple(faults)


def schedule(
    written: Sequence[str] = (), chaos: float = 0, seed: int = 0, source: str = "--fault"
) -> Schedule:
    """The schedule that `--fault`, `--chaos` and `--seed` describe, or that a file holds."""
    injections = (each for text in written for each in _injections(text, f"{source} {text}"))
    return Schedule(tuple(injections), chaos, seed)


def _injections(text: str, name: str) -> list[Injection]:
    """Reads `STEP:KIND`, where KIND is written as in a script."""
    found = StepId.split(text)
    if not found:
        examples = "1:rate_limit, all:no_usage, guard/0:empty in a branch, or refund#0:lost_reply"
        raise LabError(f"{name}: expected TURN:KIND, such as {examples}")
    step, kinds = found
    if kinds == KILL:
        return [Injection(step, Fault(KILL))]
    value = documents.parse(kinds.encode(errors="replace"), name).value
    document = Document(name, {"faults": value}, {(): 0})
    if step.tool and step.tool != EMBEDDINGS:
        faults = document.convert(ScriptedTool).fault_list()
    else:
        faults = _faults(document, document.convert(Step).faults, ())
        _check_for_embeddings(document, faults if step.tool else (), ())
    return [Injection(step, fault) for fault in faults]
