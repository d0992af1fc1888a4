"""What every built-in stage has in common."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from tokensampler.plan import Op, Step
from tokensampler.stages.settings import Rule


def setting(rule: Rule, name: str | None = None, **options: Any) -> Any:
    """A numeric field. Errors call it `name`, which is the matching keyword of Sampler."""
    return dataclasses.field(metadata={"rule": rule, "name": name}, **options)


def main_setting(op: Op, rule: Rule, **options: Any) -> Any:
    """A stage's first field, which has the operation's keyword and takes None for off."""
    return setting(dataclasses.replace(rule, off=op.off[0]), op.keyword, **options)


def switch(default: bool = False, name: str | None = None) -> Any:
    """A keyword-only flag. Its step's setting is 0 at the default, and otherwise 1."""
    return dataclasses.field(default=default, kw_only=True, metadata={"switch": True, "name": name})


class Stage:
    """The base of the built-in stages. One of your own is a hook or a control, not a subclass.

    Each is a frozen dataclass, whose `setting` and `switch` fields are its step's settings.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _op: ClassVar[Op]
    _keyword: ClassVar[str] = ""  # where it is not that of the operation

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            name = field.metadata.get("name") or f"{type(self).__name__}'s {field.name}"
            if "rule" in field.metadata:
                self._set(field.name, field.metadata["rule"].check(name, value))
            elif "switch" in field.metadata and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, but is {value!r}")

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING:
                shown.append(f"{field.name}={value!r}" if field.kw_only else repr(value))
            elif value != field.default:
                shown.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _is_off(self) -> bool:
        return bool(self._op.off and np.isin(Stage._step(self).settings[0], self._op.off).all())

    def _step(self) -> Step:
        settings = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "rule" in field.metadata:
                settings.append(field.metadata["rule"].as_numbers(value))
            elif "switch" in field.metadata:
                settings.append(float(value != field.default))
        return Step(self._op, tuple(settings))
