"""The stages, the reference and the native core all agree with the table of operations."""

import inspect
import re

import pytest

from tests.native.builds import CPU
from tests.stages.test_settings import EVERY_STAGE
from tokensampler.engine.chain import Chain
from tokensampler.operations import Kind, Op
from tokensampler.plan import SETTINGS_PER_STEP
from tokensampler.reference.run import twin_of


def test_the_native_core_has_the_same_kinds():
    header = (CPU / "core" / "plan.h").read_text(encoding="utf-8")
    body = re.search(r"enum class Kind {(.*?)}", header, re.DOTALL)[1]
    native = {name: int(number) for name, number in re.findall(r"k(\w+) = (\d+)", body)}
    assert native == {kind.name.title(): kind.value for kind in Kind}


def test_the_native_core_has_the_same_names():
    """Its compiler cannot tell a misspelt name from a right one."""
    files = [path for path in (CPU / "core").rglob("*") if path.suffix in (".h", ".cpp")]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    names = {op.name.lower() for op in Op}
    assert set(re.findall(r'case named\("(.*?)"\)', text)) == names
    assert set(re.findall(r'named\("(.*?)"\)', text)) == names


@pytest.mark.parametrize("op", list(Op)[1:], ids=lambda op: op.name)
def test_the_reference_takes_the_settings_in_order(op):
    names = inspect.getfullargspec(twin_of(op)).args
    assert names[2 if op.kind == Kind.MEMORY else 1 :] == op.settings
    assert len(op.settings) <= SETTINGS_PER_STEP


def test_each_operation_has_a_stage_that_fills_its_settings():
    steps = [step for stage in EVERY_STAGE for step in Chain([stage], 9).plans[0].steps]
    for op in Op:
        most = max(len(step.settings) for step in steps if step.op == op)
        assert op.settings[most:] in ([], ["spares_prompt"])
