"""Write signatures.md from the public names. It needs the dev extra."""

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

These are the public names, and those of `tokensampler.vllm`: `Processor` and `sampling_params`.
Other modules may change between versions. `help()` on a name describes its arguments.
`python -m docs.make_signatures` writes this page.
"""
# The package makes these, so their constructors are not public.
RESULTS = "BatchDraw Check Choice Details Draw Explanation Generation Grammar Report Scored Stage"


def filled(text):
    return textwrap.fill(text, 110, subsequent_indent=" " * 8, break_on_hyphens=False)


def call(name, function):
    """The signature without annotations, whose spelling varies with the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return filled(f"{name}{inspect.Signature(bare)}")


def members(owner, is_made):
    """Its attributes on one line, less the arguments that it was made with, and its methods."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    attributes = [] if is_made else [each.name for each in fields]
    attributes += getattr(owner, "_fields", ())
    methods = []
    for name, value in vars(owner).items():
        if name.startswith("_") and name != "__call__":
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod):
            methods.append(call(f"    .{name}", getattr(owner, name)))
        elif hasattr(value, "__get__"):
            attributes.append(name)
    names = [f".{name}" for name in dict.fromkeys(attributes) if not name.startswith("_")]
    return [filled(f"    {', '.join(names)}"), *methods] if names else methods


def entry(name, module):
    value = getattr(module, name)
    if inspect.isfunction(value):
        return [call(name, value)]
    if not inspect.isclass(value) or value.__name__ != name:  # an alias of a type
        return [name]
    if issubclass(value, enum.Enum):
        return [name, f"    {', '.join(f'.{member}' for member in value.__members__)}"]
    is_made = dataclasses.is_dataclass(value) or "__init__" in vars(value)
    is_made &= name not in RESULTS.split() and not getattr(value, "_is_protocol", False)
    return [call(name, value) if is_made else name, *members(value, is_made)]


def described(name, module):
    """A type with its summary and those of its members, since no other page explains them."""
    value = getattr(module, name)
    if not inspect.isclass(value) or value.__name__ != name:  # an alias: a string follows it
        summary = re.search(rf'^{name}\b.*\n"""(.*)"""', inspect.getsource(module), re.MULTILINE)
        return [filled(f"{name}  # {summary[1]}")]
    lines = [filled(f"{name}  # {value.__doc__}")]
    for member, held in vars(value).items():
        if not member.startswith("_"):
            head = call(f"    .{member}", held) if callable(held) else f"    .{member}"
            lines.append(filled(f"{head}  # {held.__doc__}" if held.__doc__ else head))
    return lines


def page():
    parts = [HEAD.strip()]
    for suffix in MODULES:
        module = importlib.import_module(f"tokensampler{suffix}")
        names = sorted(module.__all__, key=str.lower)
        lines_of = described if suffix == ".typing" else entry
        lines = [line for name in names for line in lines_of(name, module)]
        parts += [f"## {module.__name__}", "\n".join(["```text", *lines, "```"])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
