"""`python -m cvljax` is the `cvljax` command."""

import sys

from cvljax.cli import main

if __name__ == "__main__":
    sys.exit(main())
