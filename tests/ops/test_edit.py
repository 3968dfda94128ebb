import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastforget.ops.edit import edit, operator, reference
from fastforget.ops.noise import normals
from tests.ops import strategies as some
from tests.ops.conftest import INTERPRETED, Backend
from tests.ops.strategies import assert_matches, in_float64


@given(data=st.data())
def test_matches_reference(backend, data):
    d, rank, dtype = data.draw(st.tuples(some.widths, some.ranks, some.dtypes))
    h = data.draw(some.tensors([*data.draw(some.leading_shapes), d], dtype, backend.device))
    operand = data.draw(st.sampled_from([dtype, torch.float32, torch.float64]))
    matrices = some.tensors([d, rank], operand, backend.device, scale=d**-0.5)
    vectors = st.none() | some.tensors([d], operand, backend.device, scale=d**-0.5)
    A = data.draw(matrices)
    arguments = (
        *(h, A, data.draw(st.just(A) | matrices)),
        *data.draw(st.tuples(vectors, vectors, vectors)),
        torch.tensor([data.draw(some.seeds)], device=backend.device),
        data.draw(st.sampled_from([-1.0, 0.3])),
        data.draw(st.sampled_from([0.0, 0.61, -0.37, 100.0])),
        data.draw(st.booleans()),
        data.draw(st.sampled_from([0.0, 0.7])),
    )
    found = backend.run(operator, *arguments)
    assert found.dtype == dtype
    assert_matches(found, reference(*in_float64(arguments)))


@given(data=st.data())
def test_a_replay_of_the_flags_gives_the_gradient(backend, data):
    d, rank, dtype = data.draw(st.tuples(some.widths, some.ranks, some.dtypes))
    rows = some.tensors([*data.draw(some.leading_shapes), d], dtype, backend.device)
    matrices = some.tensors([d, rank], dtype, backend.device, scale=d**-0.5)
    h, grad, A, B = data.draw(st.tuples(rows, rows, matrices, matrices))
    rest = (None, None, None, None, -0.7, 0.61, False, 0.0)
    flags = h.new_full(h.shape[:-1], 7, dtype=torch.uint8)
    backend.run(operator, h, A, B, *rest, flags, False)
    found = backend.run(operator, grad, B, A, *rest, flags, True)
    exact = in_float64([h, A, B, grad])
    forward = reference(exact[0].requires_grad_(), *exact[1:3], *rest)
    assert_matches(found, torch.autograd.grad(forward, exact[0], exact[3])[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "d", "rank"), [(21, 600, 11), (5, 1100, 3), (2100, 2100, 1)])
def test_wide_rows_in_place(backend, rows, d, rank, dtype):
    rows = rows if backend.device == "cuda" else rows % 100 + 7  # the interpreter is slow
    h, A, B = (torch.randn(s, device=backend.device) for s in [(rows, d), *[(d, rank)] * 2])
    h, vectors = h.to(dtype), torch.randn(3, d, device=backend.device) / d**0.5
    arguments = (h, (A / d**0.5).to(dtype), B.to(dtype), *vectors, None, -1.0, 0.1, False, 0.0)
    exact = reference(*in_float64(arguments))
    assert_matches(backend.run(operator, *arguments, out=h), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 37, 7, 7), (2, 3, 9, 13), (5, 64, 4, 4), (9, 21, 2, 2)])
def test_channels_first_maps(instruction_set, shape, dtype):
    h, (A, B) = torch.randn(shape).to(dtype).movedim(1, -1), torch.randn(2, shape[1], 3) / 6
    arguments = (h, A, B, None, None, None, None, -1.0, 0.2, False, 0.0)
    assert_matches(edit(*arguments), reference(*in_float64(arguments)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_narrow_width_in_place_and_within_its_rows(instruction_set, dtype):
    for d in range(1, 150):
        memory, A = torch.randn(9, d + 2).to(dtype), torch.randn(d, 2) / d**0.5
        h, expected = memory[1:-1, 1:-1], memory.double()
        arguments = (h, A, A, None, None, None, None, -1.0, 0.0, False, 0.0)
        expected[1:-1, 1:-1] = reference(*in_float64(arguments))
        edit(*arguments, out=h)
        assert_matches(memory, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "rank"), [(3, 130), (2, 32), (1, 16), (2, 19), (12, 19), (30, 400)]
)
def test_high_ranks_on_few_rows(list_device, rows, rank, dtype):
    h, A, B = (torch.randn(s, device=list_device) for s in [(rows, 141), *[(141, rank)] * 2])
    h, A, B, (center, shift) = (x.to(dtype) for x in (h, A / 12, B / 12, B.T[:2]))
    for back in (A, B):
        arguments = (h, A, back, center, shift, None, None, -1.0, 0.3, False, 0.0)
        assert_matches(edit(*arguments), reference(*in_float64(arguments)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("d", "rank"), [(1, 1), (3, 41), (19, 12), (61, 37), (96, 64), (4200, 63)])
def test_high_ranks_on_many_rows(instruction_set, d, rank, dtype):
    h, A = torch.randn(53, d).to(dtype), torch.randn(d, rank) / d**0.5
    for basis, center in [(A, torch.randn(d)), (A.T.contiguous().T, None), (A.to(dtype), None)]:
        arguments = (h, basis, basis, center, None, None, None, -1.0, 0.3, False, 0.0)
        assert_matches(edit(*arguments), reference(*in_float64(arguments)))


@pytest.mark.parametrize("rank", [3, 20])
def test_bfloat16_rows_of_any_width_ignore_their_neighbours(instruction_set, rank):
    for d in range(30, 135):
        h = torch.full((26, d + 2), torch.nan, dtype=torch.bfloat16)[:, 1:-1].normal_()
        A = (torch.randn(d, rank) / d**0.5).bfloat16()
        arguments = (h, A, A, None, None, None, None, -1.0, 0.0, False, 0.0)
        assert_matches(edit(*arguments), reference(*in_float64(arguments)))


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_each_normal_is_that_of_the_reference(instruction_set, rank):
    h, eye, seed = torch.zeros(20_000, rank), torch.eye(rank), torch.tensor([7])
    found = edit(h, eye, eye, None, None, None, seed, 0.0, 0.0, False, 1.0)
    exact = normals(seed, range(1), len(h), rank, torch.float64)[0]
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("threshold", [0.0, 1.0], ids=["open", "closed"])
def test_every_16_bit_value_survives_an_edit_by_zero(instruction_set, dtype, threshold):
    h = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    zero, one = torch.zeros(1, 1), torch.ones(1, 1)
    found = edit(h, zero, one, None, None, None, None, 1.0, threshold, False, 0.0)
    finite = h.isfinite()
    exact = finite if threshold else finite & (h != 0)  # -0 plus 0 is 0
    assert torch.equal(found[exact].view(torch.int16), h[exact].view(torch.int16))
    assert found[~finite].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_as_torch_does(instruction_set, dtype):
    wide = torch.randn(4000) * 10 ** torch.empty(4000).uniform_(-9, 6)
    ties = (torch.arange(4096) + 0.5) * 2.0**-7
    shift = torch.cat([wide, ties, ties * 2.0**-17, torch.tensor([65519.9, 65520.0, torch.inf])])
    h, zero = torch.zeros(len(shift), dtype=dtype), torch.zeros(len(shift), 1)
    found = edit(h, zero, zero, None, shift, None, None, 1.0, 0.0, False, 0.0)
    assert torch.equal(found, shift.to(dtype))


@pytest.mark.parametrize(("rows", "d", "rank"), [(30, 6, 2), (30, 40, 2), (1, 40, 16)])
def test_a_column_that_the_first_direction_cancels_leaves_no_trace(instruction_set, rows, d, rank):
    h, A, B = torch.randn(rows, d), torch.randn(d, rank), torch.eye(d, 1).repeat(1, rank)
    A[0], A[:, 0] = 0, -torch.eye(d)[0]
    rest = (A, B, None, None, None, None, 1.0, 0.0, False, 0.0)
    assert torch.equal(edit(h, *rest), edit(h + 1e6 * torch.eye(d)[0], *rest))


def test_offsets_past_two_to_the_31(backend):
    # Pages that are never touched take no memory.
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=backend.device)
    h = memory.as_strided((3, 40), (2**30 + 4, 1)).normal_()
    A = torch.randn(40, 2, device=backend.device) / 6
    arguments = (h, A, A, None, None, None, None, -1.0, 0.0, False, 0.0)
    assert_matches(backend.run(operator, *arguments), reference(*in_float64(arguments)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(device, dtype):
    h = torch.randn(2, 9, 5, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
    A, B = (torch.randn(9, 3, device=device, requires_grad=True) for _ in range(2))
    vectors = [torch.randn(9, device=device, requires_grad=True) for _ in range(3)]
    seed = torch.tensor([5], device=device)
    torch.library.opcheck(operator.overload, (h, A, B, *vectors, seed, 0.5, 0.1, False, 0.3))


def test_a_kernel_refuses_rows_of_another_width(backend):
    h, A = torch.ones(4, 12, device=backend.device), torch.ones(8, 2, device=backend.device)
    with pytest.raises(ValueError, match=r"wrong shape|12 features"):
        backend.run(operator, h, A, A, None, None, None, None, 1.0, 0.0, False, 0.0)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's accesses are checked")
def test_a_read_out_of_bounds_fails_a_test():
    h, A = torch.ones(4, 8), torch.ones(8, 2)
    with pytest.raises(Exception, match="out of bounds"):
        Backend("triton").run(operator, h, A, A, torch.ones(7), None, None, None, 1, 0, False, 0)


def test_the_registered_operator_checks_its_arguments():
    h, A = torch.randn(4, 8), torch.randn(8, 2)
    with pytest.raises(ValueError, match=r"B must have shape \[8, 2\]"):
        torch.ops.fastforget.edit(h, A, A[:5], None, None, None, None, 1.0, 0.0, False, 0.0)
    with pytest.raises(ValueError, match="needs a seed"):
        torch.ops.fastforget.edit(h, A, A, None, None, None, None, 1.0, 0.0, False, 1.0)
