import os

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import settings
from PIL import Image
from support import TINY

from attn_translate import train
from attn_translate.recipes import dinov2
from attn_translate.scoring.extractors import LOADERS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["ATTN_TRANSLATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_WAIT_POLICY"] = "passive"  # child processes share the cores with other tests


@pytest.fixture
def dataset(tmp_path):
    "Four folders of noise; A is reddish and B bluish."
    random = np.random.default_rng(0)
    for split, count in ("trainA", 6), ("trainB", 7), ("testA", 4), ("testB", 5):
        (folder := tmp_path / "pets" / split).mkdir(parents=True)
        for i in range(count):
            pixels = random.integers(0, 100, (24, 30, 3), dtype=np.uint8)
            pixels[..., 0 if split.endswith("A") else 2] += 150
            Image.fromarray(pixels).save(folder / f"{i}.png")
    return tmp_path / "pets"


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    "A finished run on shapes, which no test may change."

    return train(**TINY | {"blocks": 6}, steps=3, run_dir=tmp_path_factory.mktemp("run"))


@pytest.fixture
def mean_colour(monkeypatch):
    "Puts an image's mean colour in the place of an extractor; gives the sizes of the batches that it sees."
    seen = []

    def features(images):
        seen.append(len(images))
        return images.float().mean((2, 3))

    monkeypatch.setitem(LOADERS, "inception-imagenet", (lambda _: (torch.nn.Identity(), features), ""))
    return seen


@pytest.fixture
def random_resnet(monkeypatch):
    "Puts a ResNet-18 with seeded weights in the place of the downloaded one."
    torch.manual_seed(0)
    resnet = torchvision.models.resnet18().eval()
    monkeypatch.setattr("attn_translate.recipes.discriminators.resnet_weights", resnet.state_dict)
    return resnet


@pytest.fixture
def random_dinov2(monkeypatch, random_resnet, tmp_path_factory):
    "Also puts a DINOv2 of two layers with seeded weights in the place of the downloaded one; gives its folder."
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, num_hidden_layers=2, mlp_ratio=1, image_size=70)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dinov2"))
    monkeypatch.setattr(dinov2, "dinov2_weights", lambda: safetensors.torch.load_file(folder / "model.safetensors"))
    dinov2._loaded.cache_clear()
    yield folder
    dinov2._loaded.cache_clear()
