import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastforget as ff
from fastforget.ops import mask as masks
from fastforget.ops import update
from fastforget.ops.noise import draw_seed
from tests.ops import strategies as some

shapes = st.lists(
    st.one_of(st.lists(st.integers(0, 6), max_size=4), st.sampled_from([[33], [16384], [7, 5001]])),
    min_size=1,
    max_size=5,
)


def seeded():
    return torch.Generator().manual_seed(0)


def flat(tensors, mask):
    pairs = zip(tensors, mask.orders, strict=True)
    return [None if x is None else masks.in_order(x, order).flatten() for x, order in pairs]


def raw_bits(tensor):
    return tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)


@given(data=st.data())
def test_mask_matches_reference(list_device, data):
    grads = [
        data.draw(some.tensors(s, data.draw(some.dtypes), list_device)) for s in data.draw(shapes)
    ]
    if data.draw(st.booleans()):
        grads = [(3 * grad).round().relu() for grad in grads]  # ties, most of them zeros
    grads.insert(data.draw(st.integers(0, len(grads))), None)
    rule, keep = (
        data.draw(st.sampled_from(masks.RULES)),
        data.draw(st.sampled_from([0, 1e-3, 0.3, 0.8, 1])),
    )
    gamma, tau = data.draw(st.sampled_from([(0.1, 0.1), (7.0, 0.5), (-2.0, 1.0)]))
    mask = ff.saliency_mask(grads, rule, gamma=gamma, tau=tau, keep=keep, generator=seeded())

    total = sum(grad.numel() for grad in grads if grad is not None)
    seed = draw_seed(seeded(), torch.device(list_device))
    expected = torch.cat(
        masks.reference(flat(grads, mask), seed, rule, gamma, tau, round(keep * total))
    )
    found = torch.cat([part for part in flat(mask.unpack(), mask) if part is not None])
    assert (found != expected).sum() <= (rule != "top")  # one value may round across a threshold
    assert mask.density == found.sum().item() / max(1, total)
    assert [getattr(m, "shape", None) for m in mask.unpack()] == [
        getattr(g, "shape", None) for g in grads
    ]


@pytest.mark.parametrize("kind", ["periodic", "sorted", "constant", "special"])
def test_top_share_is_exact_when_a_sample_misleads(list_device, kind):
    grad = torch.randn(300_000, device=list_device)
    if kind == "periodic":
        grad[32::65] *= 1e4  # just the elements that the CPU kernel samples
    elif kind == "special":
        grad[::5], grad[1::1000], grad[2::1000], grad[3::7] = -0.0, torch.inf, torch.nan, 1e-42
    else:
        grad = grad.sort().values if kind == "sorted" else grad * 0 + 1
    for grads in ([grad], [1 / (grad + 2)], list(grad.split(1001))):
        for keep in (1e-5, 0.5, 0.9):
            expected = masks.reference(grads, None, "top", 0, 0, round(keep * len(grad)))
            assert torch.equal(ff.saliency_mask(grads, "top", keep=keep).bits, masks.pack(expected))


def test_a_bit_a_weight_and_the_papers_settings_keep_everything():
    grads = [0.01 * torch.randn(1000, 64)]
    mask = ff.saliency_mask(grads)
    assert mask.bits.nbytes == 64_000 // 8 and mask.density == 1
    assert ff.saliency_mask(grads, "stochastic").density == pytest.approx(0.4977, abs=0.01)
    assert ff.saliency_mask([grads[0].double()], "top", keep=0.25).density == 0.25


@given(data=st.data())
def test_step_matches_reference_and_spares_the_rest(list_device, data):
    dtype, all_shapes = data.draw(some.dtypes), data.draw(shapes)

    def draw(dtype=dtype):
        return [data.draw(some.tensors(shape, dtype, list_device)) for shape in all_shapes]

    params, grads = (
        [p.clone() for p in draw()],
        draw(data.draw(st.sampled_from([dtype, dtype, torch.float32]))),
    )
    mask = ff.saliency_mask(data.draw(st.sampled_from([grads, params, draw()])), "stochastic")
    states = [[x.abs() for x in draw(torch.float32)] for _ in range(data.draw(st.integers(0, 2)))]
    step = update.Step(0.1, data.draw(st.sampled_from([0.0, 0.2])), 0.9, 0.99, 1e-8, 3)
    before = [param.clone() for param in params]
    exact = [[x.double() for x in tensors] for tensors in (params, *states)]
    update.masked_step(params, grads, mask, step, *states)
    for i, chosen in enumerate(mask.unpack()):
        update.reference(exact[0][i], grads[i], chosen, step, *(state[i] for state in exact[1:]))
        for found, expected in zip((params, *states), exact, strict=True):
            some.assert_matches(found[i], expected[i].cpu())
        assert torch.equal(raw_bits(params[i])[~chosen], raw_bits(before[i])[~chosen])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nothing_leaks_past_the_mask(list_device, dtype):
    param = torch.tensor([-0.0, torch.nan, 1.0, 2.0] * 20, dtype=dtype, device=list_device)
    grad = torch.tensor([-1.0, 1.0, torch.nan, 1.0] * 20).to(param)
    before = param.clone()
    mask = ff.saliency_mask((param == 2).to(dtype), "top", keep=0.25)
    ff.masked_update_(param, grad, mask, 0.5)
    assert torch.equal(raw_bits(param), raw_bits(torch.where(before == 2, 1.5, before)))


def test_tied_weights_get_both_updates_and_autograd_notices(list_device):
    weight = torch.ones(100_000, device=list_device, requires_grad=True)
    loss, grads = weight.square().sum(), [torch.ones_like(weight)] * 2
    ff.masked_update_([weight, weight], grads, ff.saliency_mask(grads, "top", keep=1), 0.25)
    assert weight.eq(0.5).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_empty_tensor_may_have_any_strides(list_device):
    empty, weight = (torch.ones(shape, device=list_device) for shape in [(1, 0), (3, 2)])
    params, grads = [empty.expand(2, 0), weight.T], [empty.expand(2, 0), weight.new_ones(2, 3)]
    ff.masked_update_(params, grads, ff.saliency_mask(grads, "top", keep=1), 0.25)
    assert weight.eq(0.75).all()
    out = weight[:0, :1].expand(0, 3)
    assert ff.project_smooth(weight.T[:0], weight[:, :1], out=out) is out


def test_offsets_past_two_to_the_31():
    # Pages that are only read, or never touched, take no memory.
    param, grad = (torch.from_numpy(np.zeros(2**31 + 64, "float16")) for _ in range(2))
    grad[-1] = 4
    mask = ff.saliency_mask(grad, "top", keep=1 / len(grad))
    ff.masked_update_(param, grad, mask, 0.5)
    assert param[-2:].tolist() == [0, -2]


OPTIMIZERS = [
    (ff.MaskedSGD, torch.optim.SGD, {"lr": 0.1}),
    (ff.MaskedSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    (ff.MaskedAdamW, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("ours", "torchs", "settings"), OPTIMIZERS)
def test_optimisers_follow_torch_inside_the_mask(list_device, ours, torchs, settings):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(5, 7)).to(
        list_device, memory_format=torch.channels_last
    )
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    mask = ff.saliency_mask([torch.randn_like(p) for p in model.parameters()], "top")

    def groups(model):
        return [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.05}]

    pair = [ours(groups(model), mask, **settings), torchs(groups(twin), **settings)]
    for number in range(4):
        for index, (p, q) in enumerate(zip(model.parameters(), twin.parameters(), strict=True)):
            q.grad = p.grad = None if index == number else torch.randn(p.shape, device=list_device)
        for optimizer in pair:
            optimizer.step()
        saved, pair[0] = pair[0].state_dict(), ours(groups(model), mask, **settings)
        pair[0].load_state_dict(saved)
    for p, q, old, chosen in zip(
        *(m.parameters() for m in (model, twin, start)), mask.unpack(), strict=True
    ):
        torch.testing.assert_close(p[chosen], q[chosen])
        assert torch.equal(p[~chosen], old[~chosen])


def test_bad_input_is_named_and_changes_nothing():
    params, grads = [torch.ones(4), torch.ones(2, 3)], [torch.ones(4), torch.ones(2, 3)]
    mask = ff.saliency_mask(grads, "top", keep=1)
    for arguments, error, message in [
        ((params[:1], grads[:1], mask, 1), ValueError, "mask covers 2"),
        ((params, grads[:1], mask, 1), ValueError, "2 params but 1 grads"),
        (
            (params, [grads[0], grads[1].T], mask, 1),
            ValueError,
            r"grads\[1\] must have shape \[2, 3\]",
        ),
        (([params[0], params[1].T], [grads[0], grads[1].T], mask, 1), ValueError, "but its mask"),
        (([params[0], torch.ones(3).expand(2, 3)], grads, mask, 1), ValueError, "share memory"),
        ((params, [grads[0], grads[1].to_sparse()], mask, 1), TypeError, "dense"),
        ((params, grads, mask.unpack(), 1), TypeError, "must come from saliency_mask"),
        ((params, grads, mask, torch.nan), ValueError, "lr"),
        (
            (params, grads, ff.SaliencyMask(mask.bits[:4], mask.shapes, mask.orders), 1),
            ValueError,
            "not fit",
        ),
    ]:
        with pytest.raises(error, match=message):
            ff.masked_update_(*arguments)
    assert all(param.eq(1).all() for param in params)
    for arguments, error, message in [
        (([None],), ValueError, "no gradient"),
        (([torch.ones(2).long()],), TypeError, "float32"),
        ((grads, "largest"), ValueError, "rule"),
        (([grads[0], torch.ones(2, device="meta")],), ValueError, "on meta"),
    ]:
        with pytest.raises(error, match=message):
            ff.saliency_mask(*arguments)
