"""Official clients and an outside validator, as the judges of `serve`."""

import os
import sys

# `scripts/python` installs them apart from the tools.
sys.path.insert(0, os.environ["CRYNUX_TESTS_CLIENTS"])
