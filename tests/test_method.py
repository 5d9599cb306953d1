"The mathematics, against finite differences and against computations that share no code with it."

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, noise
from torch import nn

from attn_translate.config import METHODS
from attn_translate.method.attention import channel_weights
from attn_translate.method.losses import attention_loss
from attn_translate.method.objective import Batch, GeneratorPass, generator_objective
from attn_translate.recipes.catalogue import build_networks
from attn_translate.resolving import resolve
from attn_translate.speed.tuned_step import make_trainer

X, Y = (noise(1, 3, 16, 16, seed=seed, dtype=torch.float64) for seed in (1, 2))


def setup(**values):
    settings = resolve(**TINY | {"blocks": 4, "tuned": False} | values)
    return settings, build_networks(settings).initialise(0).double()


def halves(generator, block=4):
    stages = list(generator)
    return nn.Sequential(*stages[: 3 + block]), nn.Sequential(*stages[3 + block :], nn.Tanh())


def naive_map(generator, discriminator, image, block=4):
    encode, decode = halves(generator, block)
    L = encode(image)
    leaf = L.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(discriminator(decode(leaf)).mean(), leaf)
    return sum(gradient[0, k].mean() * L[0, k] for k in range(L.shape[1])).clamp(min=0)


def naive_term(method, G, D_Y, F, D_X, x, first):
    if method == "cyclegan" or (method == "attention-one-way" and not first):
        return 0
    terms = []
    for block in (1, 2, 3, 4) if method == "attention-4-blocks" else (4,):
        a, fake = naive_map(G, D_Y, x, block), G(x)
        if method == "attention-single-gen":
            a, fake = a.detach(), fake.detach()
        b = naive_map(F, D_X, fake, block)
        if method == "attention-literal":
            terms.append(((a - b) ** 2).sum().sqrt())
        else:
            a, b = ((m - m.min()) / (m.max() - m.min()) for m in (a, b))
            terms.append(((a - b) ** 2).mean())
    return {"attention-weight-10": 10, "attention-weight-0.1": 0.1}.get(method, 1) * sum(terms) / len(terms)


def test_equations_1_and_2_against_finite_differences():
    _, n = setup()
    encode, decode = halves(n.G)
    L, h = encode(X).detach(), 1e-7
    nudges = h * torch.eye(L.shape[1], dtype=L.dtype)[:, None, :, None, None]
    slopes = [(n.D_Y(decode(L + nudge)).mean() - n.D_Y(decode(L - nudge)).mean()) / (2 * h) for nudge in nudges]
    w = torch.stack(slopes).detach() / L[0, 0].numel()
    there = GeneratorPass(n.G, n.D_Y, X)
    assert w.abs().max() > 1e-6
    torch.testing.assert_close(
        channel_weights(there.scores, [there.trace.features["block4"]])[0].flatten(), w, rtol=1e-4, atol=1e-9
    )
    torch.testing.assert_close(
        there.maps(["block4"])[0][0], torch.einsum("k,kij->ij", w, L[0]).relu(), rtol=1e-4, atol=1e-8
    )


def test_each_of_the_four_maps():
    _, n = setup()
    for direction, image, (G, D_Y, F, D_X) in (
        ("AtoB", X, (n.G, n.D_Y, n.F, n.D_X)),
        ("BtoA", Y, (n.F, n.D_X, n.G, n.D_Y)),
    ):
        cycle = n.cycle(direction)
        there = GeneratorPass(cycle.there, cycle.discriminator_there, image)
        back = GeneratorPass(cycle.back, cycle.discriminator_back, there.trace.image)
        torch.testing.assert_close(there.maps(["block4"])[0][0], naive_map(G, D_Y, image))
        torch.testing.assert_close(back.maps(["block4"])[0][0], naive_map(F, D_X, G(image)))


def step_gradients(**values):
    settings = resolve(**TINY | {"blocks": 4, "tuned": False} | values)
    trainer = make_trainer(build_networks(settings).initialise(0), settings)
    trainer.step(X.float(), Y.float(), 0)
    return {
        name: torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])
        for name, net in trainer.networks.named_children()
    }


@pytest.mark.parametrize("method", [name for name in METHODS if "masked" not in name])
def test_the_step_follows_equations_4_and_5(method):
    _, n = setup()
    eq5 = eq4 = 0
    for G, D_Y, F, D_X, x, y in (n.G, n.D_Y, n.F, n.D_X, X, Y), (n.F, n.D_X, n.G, n.D_Y, Y, X):
        eq5 += ((D_Y(G(x)) - 1) ** 2).mean() + 10 * (F(G(x)) - x).abs().mean() + 5 * (G(y) - y).abs().mean()
        eq5 += naive_term(method, G, D_Y, F, D_X, x, first=x is X)
        eq4 += (((D_Y(y) - 1) ** 2).mean() + (D_Y(G(x).detach()) ** 2).mean()) / 2
    found = step_gradients(method=method)
    for name, network in n.named_children():
        gradients = torch.autograd.grad(eq5 if name in "GF" else eq4, list(network.parameters()), retain_graph=True)
        expected = torch.cat([gradient.flatten() for gradient in gradients])
        assert (found[name] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("gradient", ["constant", "full"])
@pytest.mark.parametrize("tuned", [False, True])
def test_the_term_moves_generators_only(gradient, tuned):
    without, with_term = (
        step_gradients(method="cyclegan", tuned=tuned),
        step_gradients(attention_gradient=gradient, tuned=tuned),
    )
    assert {name for name in without if not torch.equal(without[name], with_term[name])} == {"G", "F"}


def test_weight_zero_is_cyclegan():
    torch.testing.assert_close(step_gradients(attention_weight=0), step_gradients(method="cyclegan"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "direction", "reached"),
    [
        ("attention", "AtoB", {"G", "G.head", "F"}),
        ("attention", "BtoA", {"F", "F.head", "G"}),
        ("attention-one-way", "AtoB", {"G", "G.head", "F"}),
        ("attention-one-way", "BtoA", set()),
        ("attention-single-gen", "AtoB", {"F"}),
        ("attention-single-gen", "BtoA", {"G"}),
    ],
)
def test_what_each_ablation_reaches(method, direction, reached):
    settings, n = setup(method=method)
    terms = generator_objective(n.cycle(direction), Batch(X), settings.for_cycle(direction)).terms
    if "attention" in terms:
        terms["attention"].backward()
    moved = [name.split(".") for name, p in n.named_parameters() if p.grad is not None and p.grad.any()]
    assert {f"{net}.head" if stage == "head" else net for net, stage, *_ in moved} == reached


def test_the_full_gradient_against_finite_differences():
    settings, n = setup(attention_gradient="full")
    weight, h = n.G.up1[0].weight, 1e-8
    way = noise(*weight.shape, dtype=torch.float64)

    def term(shift):
        weight.data += shift * way
        return generator_objective(n.cycle("AtoB"), Batch(X), settings).terms["attention"]

    slope = (torch.autograd.grad(term(0), weight)[0] * way).sum().item()
    assert slope == pytest.approx((term(h).item() - term(-2 * h).item()) / (2 * h), rel=1e-3)


@given(st.integers(2, 4), st.integers(0, 99))
def test_a_batch_gives_each_image_its_own_map(count, seed):
    _, n = setup(blocks=1)
    images = noise(count, 3, 16, 16, seed=seed, dtype=torch.float64)
    alone = torch.cat([GeneratorPass(n.G, n.D_Y, image[None]).maps(["block1"])[0] for image in images])
    torch.testing.assert_close(GeneratorPass(n.G, n.D_Y, images).maps(["block1"])[0], alone)


@given(
    st.sampled_from([0.0, 1e-42, 1e-20, 1.0]),
    st.sampled_from([0.0, 1e-42, 1.0]),
    st.sampled_from(["rescaled", "literal"]),
)
def test_empty_maps_stay_finite(first, second, distance):
    maps = [(size * noise(2, 4, 4, seed=i).relu()).requires_grad_() for i, size in enumerate((first, second))]
    loss = attention_loss(*maps, distance)
    assert all(value.isfinite().all() for value in (loss, *torch.autograd.grad(loss, maps)))


def test_the_papers_parameter_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in build_networks(resolve(preset="paper")).parameters()) == 28_285_832
