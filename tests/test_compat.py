"""What we assume of torch's internals, where a change would otherwise go unnoticed."""

import ast
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import PACKAGE, ROOT, fresh

import torchops
from torchops import _compat
from torchops.diagnostics.measure import peak_bytes
from torchops.diagnostics.profile import break_down
from torchops.switch.nodes import is_plain, storages_of

ops = torch.ops.torchops


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
            yield from (part for part in (*node.module.split("."), *(a.name for a in node.names)) if part[0] == "_")
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
            yield from [node.attr] if ast.unparse(node.value) not in ("self", "ops", "threading") else []


def test_private_names_are_used_in_one_module():
    found = {path.name: set(private_names(ast.parse(path.read_text()))) for path in PACKAGE.rglob("*.py")}
    assert [name for name, private in found.items() if private] == ["_compat.py"]


def test_no_test_module_imports_another():
    assert not [path.name for path in (ROOT / "tests").rglob("*.py") if "\nfrom test_" in path.read_text()]


def test_importing_patches_nothing_in_the_compiler():
    fresh("import_alone")


def test_a_process_may_fork_after_importing():
    """A child hangs in its first parallel loop if its parent has run one."""
    fresh("fork_after_import", OMP_NUM_THREADS="2")


def test_a_function_that_torch_has_dropped_costs_only_its_own_swap():
    fresh("without_an_operator")


def test_every_rule_has_its_hooks():
    """Only the deprecated operators may be missing from this torch."""
    overloads = ops._rules()[1]
    assert len(set(overloads) - {"cholesky", "triangular_solve", "_cholesky_solve_helper"}) >= 32
    ops._install_hooks()
    for overload in overloads:
        stock = torch._C._dispatch_dump(f"aten::{overload}")
        assert "the torchops switch" in stock or (torch.version.cuda is None and "CUDA" not in stock), overload


def test_dynamos_nodes_hold_fake_tensors_that_share_memory_as_real_ones_do():
    graphs = []
    base = torch.ones(4, 4)
    torch.compiler.reset()
    torch.compile(lambda a, b, c: a.T + b + c, backend=lambda g, _: graphs.append(g) or g)(base, base[0], base.clone())
    a, b, c = graphs[0].graph.find_nodes(op="placeholder")
    assert all(map(is_plain, (a, b, c)))
    assert storages_of([a]) == storages_of([b]) == storages_of(a.users) != storages_of([c])


def test_schemas_show_the_writes_that_they_do_not_declare():
    assert _compat.writes_an_argument(torch.ops.aten.batch_norm.default)
    assert not _compat.writes_an_argument(torch.ops.aten.view.default)


def test_a_call_by_name_is_in_the_cache_key_of_the_thread_that_compiles_it():
    from torch._inductor.codecache import FxGraphHashDetails

    def key_seen_by_a_back_end():
        tags = []

        def backend(graph, inputs):
            tags.append(FxGraphHashDetails(None, [], {}, []).cache_key_tag)
            return graph

        torch.compiler.reset()
        with torch.compiler.config.patch(cache_key_tag="mine"):
            torch.compile(lambda x: torchops.matmul(x, x), backend=backend)(torch.ones(2, 2, requires_grad=True))
        return tags

    want = [f"mine torchops {torchops._library.BUILD['id']}"]
    with ThreadPoolExecutor(1) as pool:
        assert key_seen_by_a_back_end() == pool.submit(key_seen_by_a_back_end).result() == want


def test_the_profilers_names():
    x = torch.randn(256, 256, requires_grad=True)
    assert peak_bytes(x.sin, cuda=False) == x.nbytes
    assert not break_down(x.sin).compiled
    assert break_down(lambda: torch.compile(lambda t: t.sin(), backend="eager")(x)).compiled


@pytest.mark.parametrize(
    "function", [lambda x: x.amax(1), lambda x: x[0].addmv(x, x[1]), lambda x: x.detach().addmm_(x.data, x.data)]
)
def test_coverage_follows_an_operator_into_its_backward(function):
    x = torch.zeros(300, 300, requires_grad=True)

    def step():
        out = function(x.sin())
        if out.requires_grad:
            out.backward(out.detach())

    left = set(break_down(step).others)
    assert "sin" in left
    assert not left & {"amax", "eq", "addmv", "addmm_", "outer", "mv"}
    assert ("cos" in left) == function(x.clone()).requires_grad
