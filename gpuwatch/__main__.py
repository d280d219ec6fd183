import os
import sys

# `python -m` puts the current folder first, where a script called random.py would shadow what gpuwatch imports.
sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]

from gpuwatch.cli import main  # noqa: E402

main()
