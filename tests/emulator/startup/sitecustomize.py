"""Under `pytest --emulate-metal`, each Python that a test starts runs this, and so has Metal."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests.emulator import emulate_metal_for_good

emulate_metal_for_good()
