"""`python -m tokensampler`."""

import sys

from tokensampler.cli import main

if __name__ == "__main__":
    sys.exit(main())
