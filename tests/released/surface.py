"""The public signatures and flags as data, and what counts as breaking them."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import sys
from unittest import mock

from tests.released.commands import run

MODULES = ("tokensampler", "tokensampler.hf", "tokensampler.mlx_lm", "tokensampler.testing")
COMMANDS = ("generate", "check", "serve")
# What a parameter of each kind may become.
KINDS = {
    "POSITIONAL_ONLY": {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"},
    "KEYWORD_ONLY": {"KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"},
}


def public_names(modules=MODULES):
    modules = map(importlib.import_module, modules)
    return [f"{module.__name__}.{name}" for module in modules for name in module.__all__]


def parameters(function):
    """[name, kind, the default's repr or None] for each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _ours(kind):
    return kind.__module__.partition(".")[0] == "tokensampler"


def describe(name):
    module, _, name = name.rpartition(".")
    assert name in importlib.import_module(module).__all__
    value = getattr(sys.modules[module], name)
    if not isinstance(value, type):
        return {"calls": {"()": parameters(value)}}
    if issubclass(value, enum.Enum):
        members = [f"{name}={member.value}" for name, member in value.__members__.items()]
        return {
            "bases": [b.__name__ for b in (int, enum.Flag) if issubclass(value, b)],
            "has": members,
        }
    bases = [base.__name__ for base in value.__mro__[:-1] if not _ours(base)]
    if issubclass(value, Exception):
        return {"bases": bases}
    own = {name for base in value.__mro__ if _ours(base) for name in vars(base)}
    names = {name for name in own if name[0] != "_" or name in ("__call__", "__bool__")}
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    methods = {n: getattr(value, n) for n in sorted(names) if callable(getattr(value, n))}
    return {
        "bases": bases,
        "fields": fields,
        "has": sorted(names - {*fields, *methods}),
        "calls": {name: parameters(call) for name, call in {"()": value, **methods}.items()},
    }


def breaks_in_call(old, new):
    """Why a call that suited the parameters `old` could fail or differ under `new`."""
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_index, new_kind, new_default = now.pop(name)
        if new_kind not in KINDS.get(kind, {kind}):
            yield f"{name} was {kind}, and is {new_kind}"
        if "POSITIONAL" in kind and new_index != index:
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} had the default {default}, and has {new_default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def breaks(old, new):
    """What `describe` showed at the release and no longer holds. Additions are allowed."""
    for part in "bases", "has":
        yield from (
            f"{name} is gone" for name in old.get(part, ()) if name not in new.get(part, ())
        )
    fields = old.get("fields", [])
    if new.get("fields", [])[: len(fields)] != fields:
        yield f"the fields no longer start with {fields}"
    for name, call in old.get("calls", {}).items():
        if name in new["calls"]:
            yield from (f"{name}: {why}" for why in breaks_in_call(call, new["calls"][name]))
        else:
            yield f"{name} is gone"


def flags(command):
    """Each argument of the parser that answers `tokensampler COMMAND --help`."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        run(command, "--help")
    found = {}
    for action in print_help.call_args.args[0]._actions:
        for name in action.option_strings or [action.dest]:
            found[name] = {
                "default": action.default,
                "takes a value": action.nargs != 0,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return found


def breaks_in_flags(old, new):
    for name, flag in new.items():
        if flag["required"] and not old.get(name, {}).get("required"):
            yield f"{name} has become required"
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for part in "default", "takes a value":
            if new[name][part] != was[part]:
                yield f"{name}: {part} was {was[part]!r}, and is {new[name][part]!r}"
        choices = new[name]["choices"]
        if choices and not (was["choices"] and set(was["choices"]) <= set(choices)):
            yield f"{name} now takes only {choices}"
