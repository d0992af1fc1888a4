"""The package's names are imported when the first is used."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "code",
    [
        "import tokensampler.cli; assert 'numpy' not in sys.modules",
        "from tokensampler import *; Sampler(stages=[TopK(1)])",
        "import tokensampler as ts; assert {'Sampler', 'TopK', 'step'} <= set(dir(ts))",
        "import tokensampler as ts; ts.typing.Array",
        "import tokensampler as ts; ts.stages.TopK",
        "import tokensampler as ts; ts.results.draw.Draw, ts.engine.choice.Choice, ts.reference",
        "from tokensampler import stages; assert 'tokensampler.sampler' not in sys.modules",
        "import tokensampler.settings, tokensampler as ts; ts.cdf.categorical",
        "import tokensampler as ts; assert not hasattr(ts, 'hf') and not hasattr(ts, 'a.b')",
        "import tokensampler.results.draw, tokensampler as ts; ts.Sampler()",
    ],
)
def test_in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", f"import sys; {code}"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
