"""`python -m fxx`."""

import sys

from fxx.cli import main

if __name__ == "__main__":
    sys.exit(main())
