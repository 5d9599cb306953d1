"What several test files share."

import os
import signal
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

from attn_translate.training.checkpoints import TrainingState

ROOT = Path(__file__).parents[1]
TINY = {
    "preset": "demo",
    "image_size": 16,
    "width": 4,
    "blocks": 1,
    "disc_width": 4,
    "disc_layers": 1,
    "pool_size": 3,
    "device": "cpu",
}
SMALL = {  # every departure at once
    "generator": "edit",
    "discriminator": "features",
    "augment": True,
    "muon_lr": 2e-3,
    "cycle_slack": 0.08,
    "method": "attention-masked",
}
GUIDED = {"preset": "guided", "image_size": 48, "crop_size": 32, "width": 8, "disc_width": 2, "disc_layers": 1}
GUIDED |= {"batch_size": 2, "device": "cpu"}
COMMAND = [sys.executable, "-m", "attn_translate"]


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype) * 2 - 1


def weights(run):
    return safetensors.torch.load_file(Path(run) / "weights.safetensors")


def losses(run):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in run.log]


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert losses(first) == losses(second)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def signal_at(monkeypatch, at, number=signal.SIGTERM):
    add = TrainingState.add

    def interrupted(self, losses):
        if self.step == at:
            signal.raise_signal(number)
        add(self, losses)

    monkeypatch.setattr(TrainingState, "add", interrupted)


def torchrun(processes, environment=(), **values):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "attn_translate", "train"]
    return subprocess.run(
        [*launcher, *flags(**values)], env=os.environ | dict(environment), capture_output=True, text=True
    )
