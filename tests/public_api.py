"""All that users may rely on, as lines. `python -m tests.public_api` stores them."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import cvljax
from cvljax.cli import _audit_command, _flags, _main

STORED = Path(__file__).with_suffix(".txt")


def shown(value):
    """Without what differs between machines and versions, or what a later field would add."""
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        fields = ((x, getattr(value, x.name)) for x in dataclasses.fields(value))
        own = (f"{field.name}={shown(x)}" for field, x in fields if x != field.default)
        return f"{type(value).__name__}({', '.join(own)})"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        kind = each.kind.name.lower() if each.kind > each.POSITIONAL_OR_KEYWORD else place
        default = "" if each.default is each.empty else f" = {shown(each.default)}"
        if each.name != "self":
            yield f"{name}({each.name}: {kind}){default}"


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("cvljax")]
    if any({"__init__", "__new__"} & set(vars(base)) for base in own):
        constructor = kind.__init__ if "__init__" in vars(kind) else kind
        yield from parameters(name, constructor) if not issubclass(kind, enum.Enum) else ()
    fields = set(getattr(kind, "__dataclass_fields__", ())) | set(getattr(kind, "_fields", ()))
    # A task's own methods are those of Task.
    is_task = name.startswith("cvljax.tasks.")
    for member in set() if is_task else {member for base in own for member in vars(base)} - fields:
        if member == "__call__" or not member.startswith("_"):
            yield from describe(f"{name}.{member}", getattr(kind, member))
    yield from (f"{name} --method {method}" for method in getattr(kind, "methods", ()))
    for command, query in getattr(kind, "queries", {}).items():
        yield from parameters(f"{name} {command}", query)


def describe(name, value):
    yield f"{name} = {value.value}" if isinstance(value, enum.Enum) else name
    if inspect.isclass(value):
        yield from members(name, value)
    elif callable(value):
        yield from parameters(name, value)


def current():
    packages = [each.name for each in pkgutil.iter_modules(cvljax.__path__, "cvljax.")]
    lines = []
    for module in map(importlib.import_module, ["cvljax", *(p for p in packages if "._" not in p)]):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    commands = next(each for each in _main._parser("")._actions if each.dest == "command").choices
    for command, parser in commands.items():
        flags = [flag for action in parser._actions for flag in action.option_strings]
        if options := getattr(_flags, command.title(), None):
            more = dataclasses.fields(_audit_command.Function) if command == "audit" else ()
            flags += [
                f"--{x.name.replace('_', '-')}" for x in (*dataclasses.fields(options), *more)
            ]
        lines += [f"$ cvljax {command} {flag}" for flag in flags]
    return sorted({line.replace(": keyword_only", "") for line in lines})


if __name__ == "__main__":
    STORED.write_text("\n".join(current()) + "\n")
