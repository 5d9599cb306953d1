"The tuned path against the plain one."

import os
import shutil
import statistics
import subprocess
from collections import defaultdict
from functools import cache, partial
from importlib import import_module

import pytest
import torch
from support import COMMAND, SMALL, TINY, flags, noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn_translate import train
from attn_translate.config import METHODS
from attn_translate.data.batches import training_batches
from attn_translate.data.datasets import shapes
from attn_translate.recipes.catalogue import build_networks
from attn_translate.resolving import resolve
from attn_translate.speed.compiling import record
from attn_translate.speed.hardware import tf32
from attn_translate.speed.tuned_step import generator_gradients, make_trainer
from attn_translate.storage.runs import Run
from attn_translate.training.train import first_networks

SIZES = TINY | {"blocks": 4, "width": 8, "disc_width": 8, "disc_layers": 2, "image_size": 32, "steps": 10}


@cache
def warmed(blocks, mask, preset):
    "Gradients at the very first weights swing with any rounding, so the paths are compared a little later."
    values = {"blocks": blocks, "mask": mask, "preset": preset, "steps": 100, "batch_size": 1}
    settings = resolve(**SIZES | values, tuned=False, lr=2e-3)
    trainer = make_trainer(first_networks(settings), settings)
    for step, (x, y) in enumerate(training_batches(shapes(), settings, range(60), trainer.device)):
        trainer.step(x, y, step)
    return trainer.networks.state_dict()


def steps(batches, **values):
    "The losses and gradients of each batch, all from the same weights."
    settings = resolve(**SIZES | values)
    trainer = make_trainer(build_networks(settings).to(settings.device), settings)
    assert trainer.compiled == (settings.compile == "on")
    for x, y in training_batches(shapes(), settings, batches, trainer.device):
        trainer.load_weights(warmed(settings.blocks, settings.mask, settings.preset))
        with tf32(allowed=False):
            losses = trainer.step(x, y, 0)
        weights = {name: p for name, p in trainer.networks.named_parameters() if name.endswith("weight")}
        yield (
            {name: loss.item() for name, loss in losses.items()},
            {name: p.grad.cpu().clone() for name, p in weights.items()},
        )


def one_step(batch=60, **values):
    return next(steps(range(batch, batch + 1), **values))


def assert_agree(tuned, plain):
    assert tuned[0] == pytest.approx(plain[0], rel=1e-3)
    for name, gradient in plain[1].items():
        assert (tuned[1][name] - gradient).norm() < 0.01 * gradient.norm(), name


def assert_close_in_bf16(shared, **tuned_only):
    "Rounding can move a map's peak in one batch, and so its gradient. The median of seven batches is held."
    gaps, batches = defaultdict(list), range(60, 67)
    for tuned, plain in zip(steps(batches, **shared, **tuned_only), steps(batches, **shared, tuned=False), strict=True):
        for name, value in (plain[0] | plain[1]).items():
            found, value = (torch.as_tensor(each) for each in ((tuned[0] | tuned[1])[name], value))
            gaps[name].append(((found - value).norm() / value.norm()).item())
    for name, each in gaps.items():
        limit = 0.4 if name.endswith("weight") else 0.15 if name.startswith("attention") else 0.03
        assert statistics.median(each) < limit, name


@pytest.mark.parametrize(
    "values", [*({"method": method} for method in METHODS), {"batch_size": 3}, {"attention_gradient": "full"}], ids=str
)
def test_tuned_fp32_is_the_plain_step(values):
    assert_agree(one_step(precision="fp32", **values), one_step(tuned=False, **values))


def test_the_tuned_small_recipe_is_the_plain_one(random_resnet):
    gaps = []  # rounding may tip one unit of the ResNet in one batch, so only the median is held tightly
    for batch in range(60, 65):
        tuned, plain = (one_step(batch, preset="small", **how) for how in ({"precision": "fp32"}, {"tuned": False}))
        assert tuned[0] == pytest.approx(plain[0], rel=0.03)
        gaps.append(max((tuned[1][name] - gradient).norm() / gradient.norm() for name, gradient in plain[1].items()))
    assert sorted(gaps)[2] < 1e-3
    assert one_step(batch, preset="small", precision="bf16")[0] == pytest.approx(plain[0], rel=0.2)


def test_bf16_is_close_to_the_plain_step():
    assert_close_in_bf16({"batch_size": 8}, precision="bf16")


def test_tuned_updates_are_plain_adam(dataset, tmp_path):
    tuned, plain = (
        train(**TINY, dataset=dataset, steps=4, log_every=1, lr=1e-4, run_dir=tmp_path / str(i), **how)
        for i, how in enumerate([{"precision": "fp32"}, {"tuned": False}])
    )
    assert tuned.log[-1] | {"seconds": 0} == pytest.approx(plain.log[-1] | {"seconds": 0}, rel=0.01)


def test_two_threads_give_the_bits_of_one():
    before, found = torch.get_num_threads(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        found.append(one_step())
    torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("values", [{}, {"attention_gradient": "full", "method": "attention-4-blocks"}, SMALL], ids=str)
def test_the_recorded_graph_serves_the_other_cycle(values, random_resnet):
    settings = resolve(**SIZES | values, compile="off", precision="fp32")
    networks, x = make_trainer(first_networks(settings), settings).working.networks, noise(1, 3, 32, 32)
    inputs, other = [x, torch.full((1, 5), 0.3)][: 1 + settings.augment], torch.nn.ModuleList(networks.cycle("BtoA"))
    graph, shape = record(partial(generator_gradients, settings=settings), networks.cycle("AtoB"), *inputs)
    with torch.no_grad():
        replayed = shape.unflatten(graph(*other.parameters(), *other.buffers(), -x, *inputs[1:]))
    torch.testing.assert_close(
        replayed, generator_gradients(networks.cycle("BtoA"), -x, *inputs[1:], settings=settings)
    )


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler")
@pytest.mark.long
def test_compiled_is_close_to_the_plain_step():
    assert_close_in_bf16({"blocks": 1, "attention_weight": 0.1}, compile="on", precision="bf16")


def test_a_missing_compiler_does_not_stop_a_run(dataset, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [*COMMAND, "train", *flags(**TINY, dataset=dataset, steps=2, compile="on", run_dir=tmp_path / "run")]
    assert "goes on uncompiled" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert Run(tmp_path / "run").finished and not Run(tmp_path / "run").config["hardware"]["compiled"]


@pytest.mark.parametrize("values", [*({"method": method} for method in METHODS), SMALL], ids=str)
def test_the_step_never_touches_the_host(values, monkeypatch):
    "A meta tensor has no values, so any synchronisation raises."
    updates = []
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *tensors, **_: updates.append(tensors))

    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            upload = function is torch.ops.aten.lift_fresh.default or (
                function is torch.ops.aten._to_copy.default and args[0].is_cpu
            )
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            assert upload or all(t.is_meta for t in tensors), function
            return result

    settings = resolve(**TINY | {"blocks": 4, "pool_size": 1} | values, precision="bf16")
    trainer, x = make_trainer(build_networks(settings).to("meta"), settings), torch.empty(1, 3, 16, 16, device="meta")
    with OnlyMeta():
        losses = trainer.step(x, x, 5)
    assert len(updates) == 2 and all(tensor.is_meta for tensor in tree_leaves((updates, losses)))


@pytest.mark.gpu
@pytest.mark.parametrize("values", [{}, {"cuda_graphs": False}, {"compile": "on"}], ids=str)
def test_the_gpu_step_is_close_to_the_plain_one(values):
    assert_close_in_bf16({"batch_size": 8}, device="cuda", **values)


@pytest.mark.gpu
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("compile", ["on", "off"])
def test_the_gpu_step_in_fp32_is_the_plain_one(batch_size, compile):
    on_gpu = one_step(batch_size=batch_size, device="cuda", precision="fp32", compile=compile)
    assert_agree(on_gpu, one_step(batch_size=batch_size, tuned=False))


@pytest.mark.gpu
@pytest.mark.parametrize("values", [{}, SMALL], ids=str)
def test_the_gpu_step_never_waits(values):
    settings = resolve(**SIZES | values)
    trainer, x = make_trainer(build_networks(settings).initialise(0).cuda(), settings), noise(1, 3, 32, 32).cuda()
    trainer.step(x, x, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step(x, x, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())
