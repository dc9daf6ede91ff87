"""The public surface as data, and what a later one lacks of an earlier one."""

import importlib
import inspect
import re

from typer.main import get_command

from lab.cli import app
from tests.kit import lab

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
UNKNOWN_NAME = {
    "tables": ["tables", "?"],
    "probes": ["audit", "--only", "?", "--", "true"],
    "faults": ["run", "--script", "plan", "--fault", "0:nothing"],
}


def commands():
    found = {}
    for name, command in get_command(app).commands.items():
        found[name] = {"arguments": [], "flags": {}}
        for each in command.params:
            facts = {"required": each.required, "many": each.multiple or each.nargs == -1}
            facts |= {"default": each.default} if each.default is not None else {}
            facts |= {"variable": each.envvar} if each.envvar else {}
            if each.param_type_name == "argument":
                found[name]["arguments"].append({"shown": each.metavar, **facts})
            else:
                found[name]["flags"] |= {
                    flag: {"switch": each.is_flag, **facts} for flag in each.opts
                }
    return found


def names(kind):
    """Every choice, as the command lists them after an unknown one."""
    return re.findall(r"\w+", lab(*UNKNOWN_NAME[kind]).stderr.partition("Choose from:")[2])


def keys(value, path="$"):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    items = value.items() if isinstance(value, dict) else ()
    return {each for key, item in items for each in (f"{path}.{key}", *keys(item, f"{path}.{key}"))}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return []
    return [
        " ".join(
            [each.name, each.kind.name, *[repr(each.default)] * (each.default is not each.empty)]
        )
        for each in found
        if each.name != "self" and not each.name.startswith("_")
    ]


def described(value):
    if not callable(value):
        return {}
    return {"async": inspect.iscoroutinefunction(value), "parameters": parameters(value)}


def members(owner, prefix):
    public = {name for name in dir(owner) if not name.startswith("_")} - {*dir(Exception)}
    public |= {name for name in getattr(owner, "__dataclass_fields__", ()) if name[0] != "_"}
    found = {name: getattr(owner, name, None) for name in sorted(public)}
    return {f"{prefix}.{k}": described(v) if inspect.isroutine(v) else {} for k, v in found.items()}


def python(llm):
    found = members(llm, "llm") | members(llm.bill, "llm.bill")
    found["llm.bill"] = described(type(llm.bill))
    for module in map(importlib.import_module, ("lab", "lab.harness")):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = described(value) if name != "LLM" else {}  # only the lab makes one
            found |= members(value, path) if inspect.isclass(value) else {}
    return found


def lost_parameters(old, new):
    def positional(listed):
        return [each for each in listed if each.split()[1] in POSITIONAL]

    def is_optional(each):
        return len(each.split()) > 2 or each.split()[1].startswith("VAR_")

    def as_released(each):  # a required parameter may gain a default
        bare = " ".join(each.split()[:2])
        return bare if bare in old else each

    new = [*map(as_released, new)]
    if [each for each in new if each in old] != old:
        yield f"was {old}, and is {new}"
    elif positional(new)[: len(positional(old))] != positional(old):
        yield "a new positional parameter is not at the end"
    yield from (f"{each} is required" for each in new if each not in old and not is_optional(each))


def lost(old, new, path=""):
    """Each way in which `new` does more than add to `old`."""
    if path.endswith("/parameters"):
        yield from (f"{path}: {each}" for each in lost_parameters(old, new))
    elif isinstance(old, list):
        yield from lost(dict(enumerate(old)), dict(enumerate(new)), path)
    elif isinstance(old, dict):
        for key in old:
            if key == "default" and not old[key] and new.get("many"):
                continue  # a flag that can now be repeated is still empty by default
            if key not in new:
                yield f"{path}/{key} is gone"
            else:
                yield from lost(old[key], new[key], f"{path}/{key}")
        if path.endswith(("/flags", "/arguments")):
            yield from (
                f"{path}/{k} is required" for k in new if k not in old and new[k]["required"]
            )
    elif path.endswith("/shown") and str(new).replace("[", "").replace("]", "") == old:
        return  # it has become optional
    elif (
        old != new
        and not (path.endswith("/required") and old)
        and not (path.endswith("/many") and new)
    ):
        yield f"{path} was {old!r}, and is {new!r}"
