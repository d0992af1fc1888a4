"""What is generated in the manual is current."""

import runpy
import sys

import pytest

from tests.support.tools import missing
from tests.test_examples import ROOT


@pytest.mark.skipif(sys.version_info < (3, 11), reason="both scripts import TRL, which needs 3.11")
@pytest.mark.parametrize("name", ["make_signatures", "make_table"])
def test_the_page_is_current(name):
    try:
        script = runpy.run_path(str(ROOT / "docs" / f"{name}.py"))
        page = script["page"]()
    except ModuleNotFoundError as error:
        missing(error.name)
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == page, f"run `python -m docs.{name}`"
