import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastforget.ops import aggregate, noise, smooth
from tests.ops import strategies as some
from tests.ops.strategies import assert_matches, in_float64

sample_counts = st.sampled_from([1, 2, 7, 16, 37])
scales = st.sampled_from([1.0, 200.0])  # at 200, probabilities underflow float32


@given(data=st.data())
def test_smooth_matches_reference(backend, data):
    rows, classes, rank = data.draw(st.tuples(st.integers(0, 5), some.widths, some.ranks))
    on = {"dtype": data.draw(some.dtypes), "device": backend.device}
    arguments = (
        data.draw(some.tensors([rows, classes], scale=data.draw(scales), **on)),
        data.draw(some.tensors([rows, rank], **on)),
        data.draw(some.tensors([rank, classes], scale=rank**-0.5, **on)),
        torch.tensor([data.draw(some.seeds)], device=backend.device),
        -0.8,
        data.draw(st.sampled_from([0.0, 0.61])),
        data.draw(st.booleans()),
        data.draw(st.sampled_from([0.0, 0.7, 30.0])),
        *data.draw(st.tuples(sample_counts, some.rules)),
    )
    assert_matches(backend.run(smooth.smooth, *arguments), smooth.reference(*in_float64(arguments)))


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
def test_masked_classes_and_nan_stay_in_their_rows(backend, rule):
    stacked = torch.randn(5, 3, 11, device=backend.device)
    stacked[:, 0, 4] = -torch.inf
    stacked[2, 1, 6] = torch.nan
    found = backend.run(aggregate.aggregate, stacked, rule)
    assert_matches(found, aggregate.reference(stacked.cpu().double(), rule))


@pytest.mark.parametrize("rule", aggregate.RULES)
def test_backward_in_chunks_equals_the_reference_gradient(device, rule):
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
