#!/usr/bin/env python3
"""Draws calls of single ops at their corners, and compares a binary's answers with those of the installed TensorFlow.

The corners are every element type, empty and unit sizes, extreme values, and arguments that are slightly wrong. A
result must match, and a refusal must have TensorFlow's code. A type that TensorFlow lacks for an op is skipped.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# TensorFlow reads these on import. Without oneDNN, its reference kernels give the answers.
os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import numpy as np
import tensorflow as tf

from check import difference
from recipes import RECIPES, TYPES, Arguments, Draw, family, tensors

TOLERANCE = {tf.float64: 1e-9, tf.float32: 2e-4, tf.float16: 2e-2, tf.bfloat16: 1.5e-1}
TOLERANCE |= {tf.complex128: TOLERANCE[tf.float64], tf.complex64: TOLERANCE[tf.float32]}

# Outputs whose values TensorFlow does not specify.
SPECIFIED_OUTPUTS = {"FusedBatchNormV3": 3, "FusedBatchNormGradV3": 3, "Svd": 1, "SelfAdjointEigV2": 1, "Eig": 1}

# What TensorFlow's kernels for a CPU refuse, though the op has a meaning there. A binary may answer.
GAPS = ("do not yet support dilation", "only support NHWC", "Unhandled input dimensions", "No WhereOp", "currently supported")
GAPS += ("Invalid input first dimension. Found 0", "0 was not less than 0", "filter must not have zero elements")
GAPS += ("Convolutions are not supported yet", "filter_size does not have enough elements", "TileOp : The input data type")
GAPS += ("must not be an empty tensor", "Unsupported data type", "input_min must be a scalar", "broadcast not implemented")

# These weigh a gradient of float32 by factors of float32, even where the result is wider.
SINGLE_PRECISION = ("ResizeBilinearGrad", "ResizeBicubicGrad")


def hidden(value: np.ndarray) -> tf.Tensor:
    """A tensor whose shape and value are unknown while the graph is built, so that only kernels check them."""
    return tf.compat.v1.placeholder_with_default(value, None)


def outputs_of(op: str, arguments: Arguments) -> list[tf.Tensor]:
    """The outputs, as NumPy can hold them: it has no quantised types, and drops the NUL bytes at a string's end."""

    def plain(output: tf.Tensor) -> tf.Tensor:
        if output.dtype.is_quantized:
            return tf.bitcast(output, output.dtype.name.removeprefix("q"))
        return tf.strings.join([output, "."]) if output.dtype == tf.string else output

    return [plain(output) for output in tf.nest.flatten(getattr(tf.raw_ops, op)(**arguments))]


def mismatch(op: str, got: np.ndarray, want: tf.Tensor) -> str | None:
    tolerance = TOLERANCE.get(tf.float32 if op in SINGLE_PRECISION and want.dtype == tf.float64 else want.dtype, 0)
    expected = np.asarray((tf.cast(want, tf.float32) if want.dtype == tf.bfloat16 else want).numpy())
    if want.dtype == tf.string:
        got, expected = got.astype("S9999"), expected.astype("S9999")
    return difference(got, expected, tolerance, tolerance)


def faults(op: str, args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Arguments]]:
    rng, graph = np.random.default_rng([args.seed, *op.encode()]), tf.Graph()
    accepted, refused = [], []
    for dtype in (args.type or [*TYPES, *[tf.float32] * 8]) * args.calls:
        try:
            arguments = RECIPES[op](Draw(rng, dtype), op)
            with graph.as_default():
                outputs = outputs_of(op, tensors(arguments, hidden))
            names = [output.name for output in outputs[: SPECIFIED_OUTPUTS.get(op)]]
            accepted.append((names, arguments, outputs_of(op, tensors(arguments, tf.constant))))
        except (TypeError, ValueError, tf.errors.NotFoundError):
            continue
        except tf.errors.OpError as error:
            if not any(words in error.message for words in ("allowed values", *GAPS)):
                refused.append((names, arguments, error))
    if not accepted and not args.type:
        yield "was not compared: TensorFlow accepted no call", {}
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())

    def run(names: list[str]) -> subprocess.CompletedProcess[str]:
        command = [args.bin, "run", folder / "graph.pb", "--out", folder / "out.npz", *(f"--fetch={n}" for n in names)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    together = run([name for names, _, _ in accepted for name in names]).returncode == 0
    for names, arguments, wanted in accepted:
        if names and not together and (done := run(names)).returncode != 0:
            yield f"refused: {done.stderr.strip()}", arguments
        elif names:
            with np.load(folder / "out.npz") as got:
                found = [fault for name, want in zip(names, wanted) if (fault := mismatch(op, got[name], want))]
            yield from ((f"differs: {fault}", arguments) for fault in found[:1])
    for names, arguments, error in refused:
        # TensorFlow's TruncateMod takes a division by zero for a bug of its own.
        code = "InvalidArgument" if "only integer div and mod" in error.message else type(error).__name__.removesuffix("Error")
        if names and code not in (said := run(names).stderr):
            reason = error.message.rpartition("}} ")[2].splitlines()[0]
            yield f"{'another code' if said else 'accepted'}: TensorFlow says {code}, {reason}", arguments


def summary(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)}" + (f"={value.tolist()}" if 0 < value.size < 7 else "")
    return f"[{', '.join(map(summary, value))}]" if isinstance(value, list) else str(value)


def report(op: str, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = list(faults(op, args, Path(folder)))
    for fault, arguments in found:
        print(f"{op} {fault} | {', '.join(f'{name}: {summary(it)}' for name, it in arguments.items())}", flush=True)
    sys.exit(bool(found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True, metavar="PATH", help="the binary under test")
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    parser.add_argument("--calls", type=int, default=2, metavar="N", help="for each op and type")
    parser.add_argument("--type", type=tf.as_dtype, action="append", metavar="TYPE", help="default: every type")
    parser.add_argument("ops", nargs="*", metavar="OP", help="or a module of recipes; default: every op")
    args = parser.parse_intermixed_args()

    names = sorted(op for op, recipe in RECIPES.items() if not args.ops or {op, family(recipe)} & set(args.ops))
    if unknown := set(args.ops) - set(RECIPES) - set(map(family, RECIPES.values())):
        parser.error(f"no recipe is for {', '.join(sorted(unknown))}")
    agreed = 0
    for op in names:
        # TensorFlow aborts on some arguments, so each op has a process of its own.
        process = multiprocessing.get_context("fork").Process(target=report, args=(op, args))
        process.start()
        process.join()
        agreed += process.exitcode == 0
        if process.exitcode not in (0, 1):
            print(f"{op} was not compared: TensorFlow crashed", flush=True)
    print(f"{agreed} of {len(names)} ops agree")
    return int(agreed < len(names))


if __name__ == "__main__":
    sys.exit(main())
