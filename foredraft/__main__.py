"""`python -m foredraft`."""

import sys

from foredraft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
