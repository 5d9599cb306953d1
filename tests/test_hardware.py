"The choice of a device, on machines that are made up."

import pytest
import torch
from support import TINY, noise

from attn_translate import UserError, load
from attn_translate.config import Machine
from attn_translate.data.datasets import shapes
from attn_translate.recipes.catalogue import build_networks
from attn_translate.resolving import resolve
from attn_translate.speed.hardware import device_of_process, running_on, upload
from attn_translate.speed.layers import ChannelsLastPad, tuned_copy, whole_batch_norm

PASCAL, AMPERE = (6, 1), (8, 6)


@pytest.fixture
def machine(monkeypatch):
    def make(cards=(), mps=False, rank=0, processes=1):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: cards[i])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90"])
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        for name, value in ("LOCAL_RANK", rank), ("WORLD_SIZE", processes), ("LOCAL_WORLD_SIZE", processes):
            monkeypatch.setenv(name, str(value))

    return make


@pytest.mark.parametrize(
    ("has", "asked", "chosen"),
    [
        ({"cards": [PASCAL]}, "auto", "cpu"),
        ({"cards": [PASCAL, AMPERE]}, "auto", "cuda:1"),
        ({"cards": [AMPERE] * 2}, "cuda:1", "cuda:1"),
        ({"cards": [AMPERE] * 2, "rank": 1, "processes": 2}, "auto", "cuda:1"),
        ({"mps": True}, "auto", "mps"),
        ({"mps": True, "processes": 2}, "auto", "cpu"),
    ],
)
def test_the_device(machine, has, asked, chosen):
    machine(**has)
    assert str(device_of_process(asked)) == chosen


@pytest.mark.parametrize(
    ("has", "asked", "cause"),
    [
        ({"cards": [PASCAL]}, "cuda", "no kernels"),
        ({"cards": [AMPERE] * 2, "processes": 2}, "cuda:1", "all 2 processes on one card"),
        ({"cards": [AMPERE], "processes": 2}, "auto", "a card each"),
        ({"mps": True, "processes": 2}, "mps", "can't train on MPS"),
    ],
)
def test_a_device_that_is_refused(machine, has, asked, cause):
    machine(**has)
    with pytest.raises(UserError, match=cause):
        device_of_process(asked)


def test_a_copy_to_mps_is_waited_for(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, non_blocking=False: non_blocking)
    assert upload(torch.zeros(1), torch.device("mps")) is False


def test_tf32_is_off_for_our_work_alone(tiny_run, monkeypatch):
    allowed, model = [], load(tiny_run, "cpu")
    for generator in model.generators.values():
        generator.stem.register_forward_hook(lambda *_: allowed.append(torch.backends.cudnn.allow_tf32))
    model.translate(noise(3, 16, 16))
    model.attention(noise(3, 16, 16))
    with running_on(Machine(device="cpu")):
        allowed.append(torch.backends.cudnn.allow_tf32)
    assert allowed == [False] * 3 and torch.backends.cudnn.allow_tf32


def test_running_out_of_memory_is_a_sentence():
    with pytest.raises(UserError, match="memory of cpu ran out"), running_on(Machine(device="cpu")):
        torch.empty(2**60, dtype=torch.uint8)


def test_the_gpus_layers_have_the_plain_gradients():
    x = noise(3, 8, 6, 7, dtype=torch.float64).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, plain = ChannelsLastPad(2)(whole_batch_norm(x)), torch.nn.ReflectionPad2d(2)(torch.nn.InstanceNorm2d(8)(x))
    weights = noise(*plain.shape, seed=1, dtype=torch.float64)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, weights)) for y in (ours, plain)))


def test_off_the_cpu_a_batch_goes_through_whole(monkeypatch):
    monkeypatch.setattr("attn_translate.speed.layers.batch_norm", None)
    generator = tuned_copy(build_networks(resolve(**TINY)).G.to("meta"), torch.bfloat16)
    assert generator(torch.empty(4, 3, 16, 16, device="meta", dtype=torch.bfloat16)).shape == (4, 3, 16, 16)
    assert not any(isinstance(layer, torch.nn.ReflectionPad2d) for layer in generator.modules())
    assert len(next(shapes().splits["testA"].batches(256, range(32), on="cuda"))) == 32
