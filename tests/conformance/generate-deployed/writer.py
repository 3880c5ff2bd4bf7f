"""Writes one recipe as a case: the SavedModel, its feeds, and what TensorFlow answers after loading it."""

import contextlib
import io
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from draw import Draw, strings
from model import Model, Recipe

SIGNATURE = "serving_default"
MAX_BYTES = 1_000_000


def answers(model: Model, saved: Path) -> dict[str, np.ndarray]:
    """The outputs of the last of the model's steps."""
    loaded = tf.saved_model.load(str(saved))
    feeds = {name: tf.constant(array) for name, array in model.feeds.items()}
    *_, outputs = (loaded.signatures[SIGNATURE](**feeds) for _ in range(model.steps))
    arrays = {name: np.asarray(tensor) for name, tensor in sorted(outputs.items())}
    return {name: strings(a.flat).reshape(a.shape) if outputs[name].dtype == tf.string else a for name, a in arrays.items()}


def write(recipe: Recipe, seed: int, folder: Path) -> None:
    """Replaces `folder`. The data depends on the seed and the recipe's name, and not on which other recipes run."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    saved = folder.resolve() / "model"
    # Recipes write their assets in the working directory, since the graph keeps an asset's path.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(io.StringIO()):
        draw = Draw(np.random.default_rng([seed, zlib.crc32(recipe.__name__.encode())]))
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(draw.seed())
        model = recipe(draw)
        model.save(saved)
    (saved / "fingerprint.pb").unlink(missing_ok=True)  # It holds a random id.

    expected = answers(model, saved)
    np.savez(folder / "expected.npz", **expected)
    for name, array in model.feeds.items():
        np.save(folder / f"{name}.npy", array)
    spec = {
        "graph": saved.name,
        "signature": SIGNATURE,
        "cpus": 1,
        "steps": model.steps,
        "feeds": {name: f"{name}.npy" for name in model.feeds},
        "fetches": list(expected),
        "rtol": model.rtol,
        "atol": model.atol,
    }
    (folder / "case.json").write_text(json.dumps(spec, indent=2) + "\n")

    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if size >= MAX_BYTES:
        raise ValueError(f"{folder.name} takes {size} bytes, and the limit is {MAX_BYTES}")
