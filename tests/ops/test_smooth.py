from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastforget.ops import aggregate, linear_head, noise, smooth
from fastforget.ops.operator import HAS_TRITON, gpu_kernels
from tests.ops import strategies as some
from tests.ops.conftest import DEVICES, Backend
from tests.ops.strategies import assert_matches, in_float64

sample_counts = st.sampled_from([1, 2, 7, 16, 37])
scales = st.sampled_from([1.0, 200.0])  # at 200, probabilities underflow float32


@st.composite
def smoothings(draw, device, least_rows=0):
    rows, classes, rank = draw(st.tuples(st.integers(least_rows, 5), some.widths, some.ranks))
    on = {"dtype": draw(some.dtypes), "device": device}
    return (
        draw(some.tensors([rows, classes], scale=draw(scales), **on)),
        draw(some.tensors([rows, rank], **on)),
        draw(some.tensors([rank, classes], scale=rank**-0.5, **on)),
        torch.tensor([draw(some.seeds)], device=device),
        -0.8,
        draw(st.sampled_from([0.0, 0.61])),
        draw(st.booleans()),
        draw(st.sampled_from([0.0, 0.7, 30.0])),
        *draw(st.tuples(sample_counts, some.rules)),
    )


@given(data=st.data())
def test_smooth_matches_reference(backend, data):
    arguments = data.draw(smoothings(backend.device))
    assert_matches(backend.run(smooth.smooth, *arguments), smooth.reference(*in_float64(arguments)))


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@given(data=st.data())
def test_the_triton_kernel_for_large_thin_jobs_matches_reference(data):
    from fastforget.ops.gpu import smoothing

    logits, coordinates, directions, *settings, _ = data.draw(smoothings(DEVICES[-1], 1))
    if logits.shape[1] > 1 and data.draw(st.booleans()):
        logits = logits.index_fill(1, torch.tensor(0, device=logits.device), -torch.inf)
    rule = data.draw(st.sampled_from(["probs", "lse"]))
    arguments = (logits, coordinates[:, :8], directions[:8], *settings, rule)
    always = {"_suits_thin": lambda *_: True, "_plan": smoothing._plan.__wrapped__}
    with mock.patch.multiple(smoothing, **always):
        found = Backend("triton").run(smooth.smooth, *arguments)
    assert_matches(found, smooth.reference(*in_float64(arguments)))


def assert_gradients_match(backend, grad, arguments, of_directions=True):
    pooled = smooth.reference(*in_float64(arguments)).to(grad.device, torch.float32)
    found = backend.run(smooth.smooth_backward, grad, pooled, *arguments, of_directions)
    exact = smooth.backward_reference(*in_float64([grad, pooled, *arguments]), of_directions)
    # A draw's share is an exp of its logits, whose rounding in float32 grows with their size.
    largest = arguments[0].float().nan_to_num(neginf=0).abs().max().item() + 4 * arguments[7]
    error = 1e-6 * max(4, largest) * max(1, exact.abs().max().item(), grad.abs().max().item())
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=error)


@given(data=st.data())
def test_backward_matches_reference(backend, data):
    arguments = data.draw(smoothings(backend.device, least_rows=1))
    grad = data.draw(some.tensors(arguments[0].shape, arguments[0].dtype, backend.device))
    assert_gradients_match(backend, grad, arguments, data.draw(st.booleans()))


@pytest.mark.parametrize("rule", aggregate.RULES)
@pytest.mark.parametrize(
    ("rows", "classes", "samples"), [(2, 700, 130), (1, 2100, 1), (70, 3, 4), (40, 20, 70)]
)
def test_more_than_a_tile_with_a_masked_class(backend, rows, classes, samples, rule):
    shapes = [(rows, classes), (rows, 5), (5, classes), (rows, classes)]
    *tensors, grad = (torch.randn(shape, device=backend.device) for shape in shapes)
    tensors[0][:, 1], tensors[1][0, 0] = -torch.inf, 1
    seed = torch.tensor([3], device=backend.device)
    arguments = (*tensors, seed, -0.6, 0.5, False, 0.9, samples, rule)
    assert_matches(backend.run(smooth.smooth, *arguments), smooth.reference(*in_float64(arguments)))
    grad[:, 1] = 0
    assert_gradients_match(backend, grad, arguments)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@given(data=st.data())
def test_the_triton_products_match_reference(data):
    rows, d, classes, rank = data.draw(
        st.tuples(st.integers(1, 70), some.widths, some.widths, some.ranks)
    )

    def draw(*shape):
        return data.draw(some.tensors(shape, data.draw(some.dtypes), DEVICES[-1], d**-0.25))

    bias, center = (draw(size) if data.draw(st.booleans()) else None for size in (classes, d))
    arguments = (draw(rows, d), draw(classes, d), bias, draw(d, rank), center)
    exact = linear_head.products(*in_float64(arguments))
    for found, wanted in zip(gpu_kernels().products(*arguments), exact, strict=True):
        assert_matches(found, wanted)


@given(data=st.data())
def test_aggregate_matches_reference(backend, data):
    leading = data.draw(st.lists(st.integers(0, 3), max_size=2))
    shape = [data.draw(sample_counts), *leading, data.draw(some.widths)]
    stacked = data.draw(
        some.tensors(shape, data.draw(some.dtypes), backend.device, data.draw(scales))
    )
    rule = data.draw(some.rules)
    found = backend.run(aggregate.aggregate, stacked, rule)
    assert_matches(found, aggregate.reference(stacked.cpu().double(), rule))


@pytest.mark.parametrize("rule", aggregate.RULES)
@pytest.mark.parametrize("classes", [11, 4200])
def test_masked_classes_and_nan_stay_in_their_rows(backend, rule, classes):
    stacked = torch.randn(5, 3, classes, device=backend.device)
    stacked[:, 0, 4] = -torch.inf
    stacked[2, 1, 6] = torch.nan
    found = backend.run(aggregate.aggregate, stacked, rule)
    assert_matches(found, aggregate.reference(stacked.cpu().double(), rule))


@pytest.mark.parametrize("rule", aggregate.RULES)
def test_autograd_gives_the_reference_gradient(device, rule):
    shapes = [(6, 5), (6, 3), (3, 5)]
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    arguments = (*tensors, torch.tensor([3], device=device), -0.6, 0.5, False, 0.9, 21, rule)
    grad = torch.randn(6, 5, device=device)
    found = torch.autograd.grad(smooth.smooth(*arguments), tensors, grad)
    torch.testing.assert_close(
        found, torch.autograd.grad(smooth.reference(*arguments), tensors, grad)
    )


def test_opcheck(device):
    shapes = [(6, 5), (6, 3), (3, 5)]
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    settings = (torch.tensor([3], device=device), -0.6, 0.5, False, 0.9, 9, "probs")
    torch.library.opcheck(smooth.smooth.overload, (*tensors, *settings))
    constants = [x.detach() for x in (tensors[0], smooth.smooth(*tensors, *settings), *tensors)]
    torch.library.opcheck(smooth.smooth_backward.overload, (*constants, *settings, True))
    stacked = torch.randn(4, 3, 5, device=device, requires_grad=True)
    torch.library.opcheck(aggregate.aggregate.overload, (stacked, "probs"))


def test_philox_gives_its_published_answer():
    zero = torch.tensor([0])
    words = [int(word) for word in noise.philox(zero, zero, zero, zero, zero)]
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_noise_is_standard_normal_and_uncorrelated():
    z = noise.normals(torch.tensor([1]), range(3), 40_000, 6, torch.float64)
    columns = z.permute(0, 2, 1).flatten(0, 1)
    torch.testing.assert_close(columns.cov(), torch.eye(18).double(), atol=0.03, rtol=0)
    assert abs(z.mean()) < 0.005
    assert abs(z.pow(4).mean() - 3) < 0.05
