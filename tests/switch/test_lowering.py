"""Our copy of torch's lowering of a product, against what the running torch really saves."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import make
from torch.autograd.graph import saved_tensors_hooks

from torchops.diagnostics.explain import recording
from torchops.diagnostics.stand_ins import meta_tensor

layouts = st.sampled_from(
    ["contiguous", "transposed", "heads", "reversed", "padded", "expanded_first", "odd_unit_strides"]
)
batches = st.sampled_from([(), (1,), (3,), (2, 3), (1, 3), (2, 1), (2, 1, 3)])
gradients = st.sampled_from([(True, True), (True, False), (False, True)])


def storage(t):
    return t.untyped_storage()._cdata


def assert_same_copies(function, name, operands, arguments):
    """Torch saves each factor for the other's gradient. If what it saves is not the operand's memory, it is a copy."""
    saved = []
    with saved_tensors_hooks(lambda t: saved.append(storage(t)) or t, lambda t: t):
        out = function(*operands)
    x, y = operands
    copied = [other.requires_grad and storage(t) not in saved for t, other in ((x, y), (y, x))]
    stand_ins = [meta_tensor(t.shape, t.stride(), 0, t.dtype).requires_grad_(t.requires_grad) for t in operands]
    with recording("H100"):
        kept = getattr(torch.ops.torchops_verdicts, name)(torch.device("meta"), 1, [], *arguments(*stand_ins))[2]
    assert [storage(t) in map(storage, kept) for t in stand_ins] == copied, out.grad_fn


@settings(max_examples=500)
@given(
    batches, batches, st.sampled_from([(), (1,), (4,)]), st.sampled_from([(), (1,), (5,)]), layouts, layouts, gradients
)
def test_matmul(left, right, rows, columns, x_layout, y_layout, wanted):
    x = make((*left, *rows, 6) if rows else (6,), layout=x_layout).requires_grad_(wanted[0])
    y = make((*right, 6, *columns) if columns else (6,), layout=y_layout).requires_grad_(wanted[1])
    if all(a == b or 1 in (a, b) for a, b in zip(x.shape[-3::-1], y.shape[-3::-1], strict=False)):
        assert_same_copies(torch.matmul, "matmul", (x, y), lambda *t: t)


@given(batches, layouts, layouts, st.booleans(), gradients)
def test_linear(batch, x_layout, w_layout, biased, wanted):
    x, w = make((*batch, 4, 6), layout=x_layout), make((5, 6), layout=w_layout)
    bias = make((5,)) if biased else None
    operands = x.requires_grad_(wanted[0]), w.requires_grad_(wanted[1])
    assert_same_copies(
        lambda *t: F.linear(*t, bias), "linear", operands, lambda *t: (*t, bias if bias is None else bias.to("meta"))
    )


@settings(max_examples=300)
@given(
    st.sampled_from(["bik,bkj->bij", "bhik,bhkj->bhij", "aikl,kljc->aijc", "ik,bkj->bij"]),
    st.randoms(),
    layouts,
    layouts,
    gradients,
)
def test_einsum(equation, random, x_layout, y_layout, wanted):
    terms = ["".join(random.sample(term, len(term))) for term in equation.replace("->", ",").split(",")]
    equation = f"{terms[0]},{terms[1]}->{terms[2]}"
    sizes = {label: 2 + i % 3 for i, label in enumerate("abchijkl")}
    operands = [
        make([sizes[label] for label in term], layout=layout).requires_grad_(wants)
        for term, layout, wants in zip(terms, (x_layout, y_layout), wanted, strict=False)
    ]
    assert_same_copies(lambda *t: torch.einsum(equation, *t), "einsum", operands, lambda *t: (equation, list(t)))
