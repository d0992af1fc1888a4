"""Per-row settings, narrowed to one of the rows."""

import dataclasses
from typing import Any

from tokensampler.stages.base import Stage
from tokensampler.typing import Constraint, Hook, Setting


def for_row(name: str, setting: Setting, row: int, rows: int) -> Setting:
    if not isinstance(setting, tuple):
        return setting
    if len(setting) not in (1, rows):
        raise ValueError(f"{name} has settings for {len(setting)} rows, but there are {rows}")
    own: Setting = setting[row % len(setting)]
    return own


def stage_for_row(
    stage: Stage | Hook | Constraint, row: int, rows: int
) -> Stage | Hook | Constraint:
    if not isinstance(stage, Stage):
        return stage
    names = [field.name for field in dataclasses.fields(stage) if "rule" in field.metadata]
    settings: dict[str, Any] = {
        name: for_row(repr(stage), getattr(stage, name), row, rows) for name in names
    }
    return dataclasses.replace(stage, **settings) if settings else stage
