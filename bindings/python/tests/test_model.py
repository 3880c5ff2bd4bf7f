"""`rondel.load`, against TensorFlow's results in the conformance cases."""

import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import rondel

CASES = Path(__file__).parents[3] / "tests/conformance/cases"
SIGNED = sorted(file.parent for file in CASES.glob("models/*/case.json") if "signature" in json.loads(file.read_text()))


def graph(folder, *nodes):
    (folder / "graph.pbtxt").write_text("\n".join(f"node {{ {node} }}" for node in nodes))
    return rondel.load(folder / "graph.pbtxt")


def identity(folder, dtype):
    placeholder = f'name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_{dtype} }} }}'
    return graph(folder, placeholder, 'name: "y" op: "Identity" input: "x"')


@pytest.mark.parametrize("folder", SIGNED, ids=lambda folder: folder.name)
def test_a_signature_gives_tensorflows_results(folder):
    spec = json.loads((folder / "case.json").read_text())
    model, feeds = rondel.load(folder / spec["graph"]), {key: np.load(folder / file) for key, file in spec["feeds"].items()}
    for key, value in feeds.items():
        declared = model.signatures[spec["signature"]].inputs[key]
        assert declared.dtype == value.dtype.name and (declared.shape is None or len(declared.shape) == value.ndim)
    for _ in range(spec.get("steps", 1)):
        outputs = model.call(feeds, spec["signature"])
    for key, want in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(outputs[key], want, spec.get("rtol", 0), spec.get("atol", 0), strict=True)


def test_replicas_share_a_batch():
    folder = Path(__file__).parents[3] / "examples/classify-digits"
    feeds = {"image": np.load(folder / "images.npy")}
    expected = rondel.load(folder / "model").call(feeds)
    for key, value in rondel.load(folder / "model", replicas=3, rows={"digit": True}).call(feeds).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-6, strict=True)
    with pytest.raises(rondel.Error, match="at least one replica"):
        rondel.load(folder / "model", replicas=0)


def test_there_are_signatures_to_check():
    assert SIGNED


def test_a_restored_model_goes_on_to_the_same_bits(tmp_path):
    first, second = (rondel.load(CASES / "models/train-digits/graph.pb") for _ in range(2))
    with pytest.raises(rondel.Error, match="FailedPrecondition"):
        first.run("loss")
    first.run(targets="init")
    start = first.run("loss", targets=["train"])
    first.save(tmp_path / "model")
    second.restore(tmp_path / "model")
    assert first.run(["loss"], targets=["train"]) == second.run(["loss"], targets=["train"]) != [start]


@pytest.mark.parametrize(
    ("dtype", "fed", "want"),
    [
        ("FLOAT", np.arange(12, dtype=np.float32).reshape(3, 4).T[::2], np.float32([[0, 4, 8], [2, 6, 10]])),
        ("FLOAT", [1, 2.5], np.float32([1, 2.5])),
        ("HALF", np.zeros((0, 3), np.float16), np.zeros((0, 3), np.float16)),
        ("INT32", np.array([1, 256], ">i4"), np.int32([1, 256])),
        ("FLOAT", np.float64([0.1, np.inf]), np.float32([0.1, np.inf])),
        ("FLOAT", np.int64([[3]]), np.float32([[3]])),
        ("UINT8", np.int64([0, 255]), np.uint8([0, 255])),
        ("INT64", np.int32(-7), np.array(-7, np.int64)),
        ("INT32", 7, np.array(7, np.int32)),
        ("BOOL", [True, False], np.array([True, False])),
        ("STRING", [["é", b"a\0"]], np.array([["é".encode(), b"a\0"]], object)),
        ("STRING", "word", np.array(b"word", object)),
    ],
)
def test_arrays_go_in_and_come_out(dtype, fed, want, tmp_path):
    got = identity(tmp_path, dtype).run("y", {"x": fed})
    np.testing.assert_array_equal(got, want, strict=True)
    assert got.flags.writeable


def test_errors_have_their_code_and_text(tmp_path):
    model = identity(tmp_path, "INT32")
    for call, code, words in [
        (lambda: rondel.load(tmp_path / "absent"), "NotFound", "absent"),
        (lambda: model.run("z", {"x": 1}), "InvalidArgument", "'z'"),
        (lambda: model.run("y", {"x": 1.5}), "InvalidArgument", "float64"),
        (lambda: model.run("y", {"x": np.float64([1])}), "InvalidArgument", "float64"),
        (lambda: model.run("y", {"x": np.int64([1, 2**31])}), "InvalidArgument", "2147483648 does not fit int32"),
        (lambda: identity(tmp_path, "HALF").run("y", {"x": np.float64(1e5)}), "InvalidArgument", "does not fit float16"),
        (lambda: model.run("y", {"x": np.array([None])}), "InvalidArgument", "str or bytes"),
        (lambda: model.call({}), "NotFound", "no signature"),
    ]:
        with pytest.raises(rondel.Error, match=words) as caught:
            call()
        assert caught.value.code == code


def test_a_timeout_and_ctrl_c_end_a_step(tmp_path):
    route = "/job:localhost/replica:0/task:0/device:CPU:0"
    attrs = {"tensor_type": "type: DT_FLOAT", "tensor_name": 's: "never"', "send_device_incarnation": "i: 1"}
    attrs |= {"send_device": f's: "{route}"', "recv_device": f's: "{route}"'}
    text = " ".join(f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items())
    model = graph(tmp_path, f'name: "stuck" op: "_Recv" {text}')
    with pytest.raises(rondel.Error, match="(?s)DeadlineExceeded.*never"):
        model.run("stuck", timeout=0.05)
    with pytest.raises(rondel.Error, match="(?s)FailedPrecondition.*never"):
        model.run("stuck")

    true = 'attr { key: "value" value { tensor { dtype: DT_BOOL tensor_shape {} bool_val: true } } }'
    endless = graph(
        tmp_path,
        f'name: "true" op: "Const" attr {{ key: "dtype" value {{ type: DT_BOOL }} }} {true}',
        'name: "enter" op: "Enter" input: "true" attr { key: "frame_name" value { s: "loop" } }',
        'name: "merge" op: "Merge" input: "enter" input: "next"',
        'name: "going" op: "LoopCond" input: "merge"',
        'name: "switch" op: "Switch" input: "merge" input: "going"',
        'name: "next" op: "NextIteration" input: "switch:1"',
        'name: "exit" op: "Exit" input: "switch"',
    )
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        endless.run("exit", timeout=60)
