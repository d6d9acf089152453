"""Formulas whose obvious plan would be a bad one."""

import pytest
import torch
from torch.testing import assert_close

import lazyein as le
from tests.support.checks import points
from tests.support.kernels import dense_gaussian
from tests.support.memory import with_peak_bytes


@pytest.mark.parametrize("mask", [lambda h, i, j: (i - j).abs() <= 20 * h + 1, lambda h, i, j: j % 3 == h])
def test_a_mask_may_depend_on_a_channel(mask):
    x = points(300)
    K = le.ein(
        lambda h, i, j: torch.where(mask(h, i, j), (-0.5 * (x[i] - x[j]).square().sum()).exp(), 0), (3, 300, 300)
    )
    h, i, j = torch.arange(3)[:, None, None], torch.arange(300)[:, None], torch.arange(300)
    assert_close(K.sum(-1).evaluate(), torch.where(mask(h, i, j), dense_gaussian(x, x), 0).sum(-1))


def test_a_product_inside_a_concatenation_is_hoisted_once():
    a, u, w = points(3, 12), points(3, 6), points(6, 12)
    lazy = torch.cat([le.lazify(a), le.lazify(u) @ le.lazify(w)])
    assert_close(lazy.sin().diagonal().evaluate(), torch.cat([a, u @ w]).sin().diagonal())


def test_a_contrastive_loss_fuses():
    q, k = torch.randn(3000, 32), torch.randn(4000, 32)
    plan = le.ein(lambda i, j: q[i] @ k[j]).log_softmax(1).diagonal().mean().explain()
    assert max(plan.steps, key=lambda step: step.flops).strategy == "fused"


def test_a_repeated_stencil_costs_in_proportion_to_its_steps():
    def step(u):
        return le.ein(lambda i: u[(i + 1) % 50] + u[(i - 1) % 50] + u[i])

    u = le.lazify(torch.randn(50))
    for _ in range(10):
        u = step(u)
    assert u.explain().flops < 10 * 50 * 100


def test_forces_on_a_few_thousand_atoms_store_no_pairs():
    """Their sum over the atoms is short enough, and has the ops, to be mistaken for a distance."""
    x = torch.rand(3000, 3, requires_grad=True)
    d = le.ein(lambda i, j: x[i] - x[j] - (x[i] - x[j]).round())
    energy = (1 / (d.square().sum(-1) + 0.1) ** 3).sum().evaluate()
    assert with_peak_bytes(energy.backward)[1] < 3000**2
