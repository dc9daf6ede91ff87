"""Finds a script by name, path, mapping or function, and checks it."""

import functools
import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from lab import bundle, documents, modules, patterns
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, Prices, Tariff, listed
from lab.documents import Document, Place
from lab.errors import LabError, unknown
from lab.jsontext import encode
from lab.script import conditions
from lab.script.faults import KINDS, Fault, FaultOptions
from lab.script.model import CACHE_MINIMUM, Branch, CompiledStep, Script, ScriptFunction
from lab.script.schedule import Placement, Schedule
from lab.script.schema import CacheForm, FaultForm, Pattern, ScriptForm, Step, When

ScriptSource = str | os.PathLike[str] | Mapping[str, object] | ScriptFunction
_SUFFIXES = (".yaml", ".yml", ".json")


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
        return [_compile(Document("script", dict(source)), "script")]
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
    return _compile(documents.read(path), path.stem)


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


def _compile(document: Document, name: str) -> Script:
    form = document.convert(ScriptForm)
    try:
        digest = _digest(document.value)
    except (TypeError, ValueError, RecursionError) as error:
        raise document.error((), f"it holds a value that is not JSON: {error}") from None
    branches = [_branch(document, None, form.turns, ())]
    for index, each in enumerate(form.branches):
        _check_when(document, each.when, ("branches", index, "when"))
        branches.append(_branch(document, each.when, each.turns, ("branches", index)))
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
        cache_minimum=minimum if form.cache else None,
    )


def _embedding_faults(document: Document, form: ScriptForm) -> tuple[Fault, ...]:
    place = ("embeddings", "faults")
    faults = _faults(document, form.embeddings.faults, place) if form.embeddings else ()
    for fault in faults:
        kind = KINDS[fault.name]
        if kind.needs_stream or kind.group not in ("status", "transport"):
            raise document.error(place, f"{fault.name} needs a reply, so embeddings cannot have it")
    return faults


def _tariff(document: Document, form: ScriptForm) -> Tariff:
    if isinstance(form.prices, tuple):
        try:
            return Tariff(Prices(*form.prices))
        except ValueError as error:
            raise document.error(("prices",), str(error)) from None
    if not isinstance(form.prices, str):
        return Tariff(form.prices or DEFAULT_PRICES)
    if tariff := listed(form.prices[:200], SCRIPT_DATE):
        return tariff
    cause = f"no prices are known for {form.prices!r}; give them as [input, cached, output]"
    raise document.error(("prices",), cause)


def _branch(document: Document, when: When | None, steps: list[Step], place: Place) -> Branch:
    compiled, ends, end = [], [], 0.0
    for index, step in enumerate(steps):
        here = (*place, "turns", index)
        if end == math.inf:
            raise document.error(here, "never reached: the step before it repeats forever")
        compiled.append(_compile_step(document, step, here))
        end += math.inf if step.repeat == "forever" else step.repeat
        ends.append(end)
    return Branch(when, compiled, ends)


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
        finish=step.finish or "stop",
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
            options, allowed = given or FaultOptions(), ("times", *KINDS[name].options)
            for key, value in msgspec.structs.asdict(options).items():
                if value is not None and key not in allowed:
                    cause = f"{name} takes no `{key}`, only: {', '.join(allowed)}"
                    raise document.error((*place, index), cause)
            if name == "status" and options.code is None:
                raise document.error((*place, index), "give the code: {status: {code: 418}}")
            faults.append(Fault(name, options))
    return tuple(faults)


def schedule(flags: Sequence[str] = (), chaos: float = 0, seed: int = 0) -> Schedule:
    """The schedule that `--fault`, `--chaos` and `--seed` describe."""
    return Schedule(tuple(map(_placement, flags)), chaos, seed)


def _placement(flag: str) -> Placement:
    """Reads `TURN:KIND`. The turn is None for `all`, and KIND is written as in a script."""
    found = re.fullmatch(r"(all|[0-9]{1,9}):\s*(.+)", flag)
    if not found:
        raise LabError(f"--fault {flag}: expected TURN:KIND, such as 1:rate_limit or all:no_usage")
    parsed = documents.parse(found[2].encode(errors="replace"), f"--fault {flag}")
    document = Document(parsed.name, {"faults": parsed.value}, {(): 0})
    faults = _faults(document, document.convert(Step).faults, ())
    return Placement(None if found[1] == "all" else int(found[1]), faults)
