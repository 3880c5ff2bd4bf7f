"""`python -m rondel.torch SCRIPT [ARGUMENT...]` runs an unchanged script, in which "gloo" means rondel."""

import runpy
import sys
from pathlib import Path

from . import replace_gloo

if len(sys.argv) < 2 or not Path(sys.argv[1]).exists():
    problem = f"there is no script {sys.argv[1]!r}\n" if len(sys.argv) > 1 and not sys.argv[1].startswith("-") else ""
    sys.exit(f"{problem}usage: python -m rondel.torch SCRIPT [ARGUMENT...]")

replace_gloo()
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
