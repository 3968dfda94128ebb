import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastforget.ops import matmul as module
from fastforget.ops.matmul import matmul
from fastforget.ops.native import native
from tests.ops import strategies as some
from tests.ops.strategies import assert_matches

sizes = st.one_of(some.widths, st.sampled_from([1, 2, 65, 257]))


@given(data=st.data(), m=sizes, k=sizes, n=sizes, stack=st.lists(st.integers(1, 3), max_size=1))
def test_the_kernel_fills_its_part_of_any_layout(instruction_set, data, m, k, n, stack):
    a = data.draw(some.tensors([*stack, m, k]))
    b = data.draw(some.tensors([*stack, k, n], scale=k**-0.5))
    margin, turned = data.draw(st.integers(0, 1)), data.draw(st.booleans())
    shape = (n + margin, m + margin) if turned else (m + margin, n + margin)
    whole = torch.full((*stack, *shape), torch.nan)
    out = (whole.mT if turned else whole)[..., :m, :n]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_beats_blas", lambda a, b: True)
        matmul(a, b, out)
        assert torch.equal(matmul(a, b), out)
    assert_matches(out, a.double() @ b.double())
    assert whole.isfinite().sum() == out.numel()


def test_threads_do_not_change_the_result(instruction_set):
    a, b, found = torch.randn(131, 300), torch.randn(300, 190), torch.empty(2, 131, 190)
    for threads, out in zip((5, 1), found, strict=True):
        torch.set_num_threads(threads)
        native.matmul(out, a, b)
    assert torch.equal(*found)


def test_float64_and_gradients_are_left_to_torch():
    a = torch.randn(80, 80, dtype=torch.float64)
    assert torch.equal(matmul(a, a), a @ a)
    assert matmul(a.float(), a.float().requires_grad_()).requires_grad


def test_shapes_that_disagree_are_refused():
    with pytest.raises(ValueError, match="b has the wrong shape"):
        native.matmul(torch.empty(4, 4), torch.ones(4, 3), torch.ones(4, 4))
    with pytest.raises(ValueError, match="out has the wrong shape"):
        native.matmul(torch.empty(3, 4), torch.ones(4, 4), torch.ones(4, 4))
