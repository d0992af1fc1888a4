"""Write signatures.md from the docstrings of the public names. It needs the dev extra."""

import dataclasses
import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("signatures.md")
MODULES = ("", ".mlx_lm", ".hf", ".trl", ".grammar", ".testing", ".typing")
HEAD = """\
# Signatures

These are the public names, with their docstrings. Other modules may change between versions.
`tokensampler.vllm` is in [its reference](vllm.md).
`python docs/make_signatures.py` writes this page.
"""
# The package makes these, so their constructors are not public.
RESULTS = "Check Choice Details Draw Explanation Generation Grammar Report Scored Stage".split()  # noqa: SIM905
SECTION = re.compile(r"^(Args|Attributes|Returns):\n((?:    .*\n?)+)", re.MULTILINE)


def as_list(section):
    if section[1] == "Returns":
        return f"Returns {textwrap.dedent(section[2])}"
    entries = re.split(r"\n(?=\S)", textwrap.dedent(section[2]).strip())
    pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
    return "".join(f"- `{names.replace(', ', '`, `')}`: {text}\n" for names, text in pairs)


def prose(value):
    return SECTION.sub(as_list, inspect.cleandoc(value.__doc__ or "")).strip()


def call(name, function):
    """The signature without annotations, whose spelling varies with the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = textwrap.fill(f"{name}{inspect.Signature(bare)}", 96, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def members(owner):
    properties, methods = [], []
    for name, value in vars(owner).items():
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(value, property):
            properties.append(f"- `{name}`: {' '.join(prose(value).split())}".rstrip(": "))
        elif inspect.isfunction(value) or isinstance(value, classmethod):
            method = getattr(owner, name)
            methods += [f"#### {owner.__name__}.{name}".replace("__call__", r"\_\_call\_\_")]
            methods += [call(name, method), prose(method)]
    return ["Properties:", "\n".join(properties), *methods] if properties else methods


def entry(module, name):
    value = getattr(module, name)
    if inspect.isfunction(value):
        return [call(name, value), prose(value)]
    if not inspect.isclass(value) or value.__name__ != name:  # an alias: a string follows it
        source = inspect.getsource(importlib.import_module("tokensampler.typing"))
        return [re.search(rf'^{name}\b.*\n"""(.*)"""', source, re.MULTILINE)[1]]
    if issubclass(value, enum.Enum):
        return [prose(value), ", ".join(f"`{member}`" for member in value.__members__)]
    is_made = dataclasses.is_dataclass(value) or "__init__" in vars(value)
    is_made &= name not in RESULTS and not getattr(value, "_is_protocol", False)
    return [call(name, value) if is_made else "", prose(value), *members(value)]


def page():
    parts = [HEAD.strip()]
    for suffix in MODULES:
        module = importlib.import_module(f"tokensampler{suffix}")
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            parts += [f"### {name}", *entry(module, name)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
