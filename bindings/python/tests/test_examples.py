"""The example and the programs of the manual, started as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]
PAGES = (ROOT / "docs/pytorch.md").read_text() + (ROOT / "docs/python.md").read_text()
PROGRAMS = re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL)


def python(*words):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, *words], cwd=ROOT, env=os.environ | settings, text=True, timeout=180)


def torchrun(*words):
    meeting = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return python("-m", "torch.distributed.run", *meeting, "--nproc-per-node", "2", *words)


def test_ddp_trains_to_the_same_parameters_as_on_gloo(tmp_path):
    for backend in ("rondel", "gloo"):
        losses = re.findall(r"loss (\S+)", torchrun("bindings/python/examples/ddp.py", backend, tmp_path / backend))
        assert float(losses[2]) < float(losses[0]) / 2
    torch.testing.assert_close(torch.load(tmp_path / "rondel"), torch.load(tmp_path / "gloo"), rtol=0, atol=0)


def test_the_docs_all_reduce(tmp_path):
    (tmp_path / "sum.py").write_text(PROGRAMS[0])
    assert torchrun(tmp_path / "sum.py").count("tensor([3., 3., 3.])") == 2


def test_the_docs_saved_model_gives_digits():
    digits = python("-c", PROGRAMS[1]).strip("[]\n").split()
    assert digits and set(digits) <= set("0123456789")


def test_the_docs_training_run_needs_no_torch(tmp_path):
    program = PROGRAMS[2].replace("/tmp/digits", str(tmp_path / "digits")) + "import sys; assert 'torch' not in sys.modules"
    assert float(python("-c", program).split()[-1]) > 0.5


def test_torch_finds_the_backend_without_an_import():
    program = "import torch.distributed as d; d.init_process_group('rondel', store=d.HashStore(), rank=0, world_size=1)"
    assert python("-c", f"{program}; d.barrier(async_op=True); print(d.get_backend())") == "rondel\n"
