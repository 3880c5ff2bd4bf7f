"""Frameworks that name Gloo themselves, in scripts that know nothing of rondel."""

import socket

import pytest
from test_examples import python, torchrun

REPORT = """
import torch
import torch.distributed as dist

def report(model):
    backend = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    print(f"<{backend} {sum(weight.double().sum() for weight in model.parameters())}>", flush=True)

torch.manual_seed(0)
inputs = torch.randn(32, 4)
batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), 4)
"""

ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches)
for inputs, targets in batches:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
assert len(accelerator.gather_for_metrics(targets)) == 8
report(model)
accelerator.end_training()
"""

LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        report(self)

quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet).fit(Model(), batches)
"""


def reports(output):
    return [report.split(">")[0].split() for report in output.split("<")[1:]]


def assert_same_as_on_gloo(ours, theirs):
    [[_, weights], _] = reports(theirs)
    assert reports(theirs) == [["gloo", weights]] * 2
    assert reports(ours) == [["rondel", weights]] * 2


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "train.py").write_text(REPORT + ACCELERATE)
    assert_same_as_on_gloo(torchrun("-m", "rondel.torch", script), torchrun(script))


def test_lightning_which_starts_the_other_rank_itself(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("MASTER_PORT", str(probe.getsockname()[1]))
    (script := tmp_path / "train.py").write_text(REPORT + LIGHTNING)
    assert_same_as_on_gloo(python("-m", "rondel.torch", script), python(script))
