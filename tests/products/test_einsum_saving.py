"""Where torch's einsum saves a copy of an operand, ours may save the packed form that both passes read."""

from functools import partial

import pytest
import torch
from layouts import meta
from oracle import with_gradients

import torchops

EQUATION = "bkic,bkjc->bijc"


def saved_bytes(*operands, equation=EQUATION):
    plan = torchops.explain("einsum", equation, *operands, quiet=True)
    return [step.copied_bytes for step in plan.forward if step.result == "saved"], plan


def test_each_operand_is_packed_once():
    x = meta(2, 256, 256, 64)
    saved, plan = saved_bytes(x, meta(*x.shape))
    assert saved == [x.nbytes] * 2
    assert not any(f"packs {name}," in f"{step.detail}," for step in plan.steps for name in "xy")


def test_only_an_operand_that_the_backward_reads_is_saved():
    x, y = meta(2, 256, 256, 64).requires_grad_(), meta(2, 256, 128, 64)
    assert saved_bytes(x, y)[0] == [y.nbytes]


def test_nothing_is_copied_where_torch_saves_the_operand_itself():
    assert saved_bytes(meta(1, 512, 512, 64), meta(1, 512, 512, 64))[0] == []


def test_nothing_is_copied_that_a_kernel_reads_where_it_lies():
    saved, plan = saved_bytes(meta(8, 128, 24, 64), meta(8, 128, 24, 64), equation="blhn,blhp->bhpn")
    assert (saved, plan.copied_bytes) == ([], 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_gradients_of_both_orders_come_through_a_saved_copy(device, dtype):
    """Small integers keep every sum exact."""

    def integers(*shape):
        parts = torch.randint(-1, 2, (*shape, 2), device=device).float()
        return torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0].contiguous()

    def second_order(einsum, x, y):
        leaves = [t.detach().requires_grad_() for t in (x, y)]
        dx, dy = torch.autograd.grad(einsum(EQUATION, *leaves), leaves, grad, create_graph=True)
        return torch.autograd.grad([dx, dy], leaves, [x, y])

    x, y, grad = integers(2, 96, 96, 64), integers(2, 96, 88, 64).conj(), integers(2, 96, 88, 64)
    with torchops.routes("cuda_plans"):
        assert saved_bytes(x, y)[0]
        first = with_gradients(partial(torchops.einsum, EQUATION), [x, y], grad)
        second = second_order(torchops.einsum, x, y)
    assert [t.stride() for t in first[1:]] == [x.stride(), y.stride()]
    assert all(map(torch.equal, first, with_gradients(partial(torch.einsum, EQUATION), [x, y], grad)))
    assert all(map(torch.equal, second, second_order(torch.einsum, x, y)))
