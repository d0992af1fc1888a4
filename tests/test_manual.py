"""The manual's generated page is current."""

import runpy

from tests.support.tools import missing
from tests.test_examples import ROOT


def test_the_signatures_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_signatures.py"))
    try:
        page = script["page"]()
    except ModuleNotFoundError as error:
        missing(error.name)
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == page, "run `python docs/make_signatures.py`"
