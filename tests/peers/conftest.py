import pytest

from benchmarks.real_rows import SMOLLM, XLMR, real_rows


@pytest.fixture(
    params=[
        pytest.param((SMOLLM, 4), id="smollm", marks=pytest.mark.model),
        pytest.param((XLMR, 13), id="xlmr", marks=pytest.mark.model),
    ]
)
def rows(request):
    """Sixteen real rows of 49,152 scores, or five of 250,002."""
    model, step = request.param
    return real_rows(model)[::step].copy()
