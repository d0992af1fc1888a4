"""What every built-in stage has in common."""

import dataclasses
from typing import Any, ClassVar

from tokensampler.plan import Op, Step
from tokensampler.stages.settings import Rule


def setting(rule: Rule, name: str | None = None, **options: Any) -> Any:
    """A numeric field. Errors call it `name`, which is the matching keyword of Sampler."""
    return dataclasses.field(metadata={"rule": rule, "name": name}, **options)


def switch() -> Any:
    """A keyword-only field that is False unless asked for."""
    return dataclasses.field(default=False, kw_only=True, metadata={"switch": True})


class Stage:
    """A frozen dataclass. Its `setting` and `switch` fields, in order, are its step's settings."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _op: ClassVar[Op]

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
                shown.append(repr(value))
            elif value != field.default:
                shown.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _step(self) -> Step:
        settings = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "rule" in field.metadata:
                settings.append(field.metadata["rule"].as_numbers(value))
            elif "switch" in field.metadata:
                settings.append(float(value))
        return Step(self._op, tuple(settings))
