"""Trains each of `models.CASES` on replicas, and compares the checkpoint and the fetches with TensorFlow's on one device.

Usage: check.py RONDEL [CASE]...
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from models import CASES, Arrays, Case, read

# The number of processes, and the options.
LAYOUTS = [
    (1, "--replicas 4"),
    (1, "--replicas 3 --no-optimize --algorithm ring"),
    (2, "--replicas 2"),
    (2, "--replicas 3 --algorithm ring"),
]


def compare(actual: Arrays, expected: Arrays) -> None:
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def check(rondel: str, case: Case, folder: Path, processes: int, options: str) -> None:
    launcher = [rondel, "launch", "-n", str(processes), "--"] if processes > 1 else []
    outputs = ["--save", str(folder / "trained"), "--out", str(folder / "out.npz")]
    subprocess.run([*launcher, rondel, "run", *case.options, *options.split(), *outputs], check=True, timeout=300)
    compare(read(folder / "trained"), case.variables)
    with np.load(folder / "out.npz") as fetched:
        compare(dict(fetched), case.fetches)


def main(rondel: str, *names: str) -> None:
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            case = CASES[name](Path(folder))
            for processes, options in LAYOUTS:
                print(f"{name}: {processes} × {options}", flush=True)
                check(rondel, case, Path(folder), processes, options)


if __name__ == "__main__":
    main(*sys.argv[1:])
