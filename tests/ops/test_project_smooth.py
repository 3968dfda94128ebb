import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastforget as ff
from fastforget.ops import aggregate, noise, one_pass, smooth
from tests.ops import strategies as some
from tests.ops.strategies import assert_matches


def basis(d, k, device="cpu"):
    return torch.linalg.qr(torch.randn(d, k)).Q.to(device)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(params=["one pass", "in steps"])
def either_product(request, monkeypatch):
    """Takes a CPU through the Python that a GPU uses, too."""
    if request.param == "in steps":
        monkeypatch.setattr(one_pass, "under_head", lambda *_: None)


def as_printed(h, U, head, z, alpha, tau, center, project, rule):
    """Algorithms 1 and 2 in float64, with the d x d projector and every draw."""
    h, U, center = h.double(), U.double(), center.double()
    P = torch.eye(len(U)) - alpha * U @ U.T
    gated = ((h - center) @ U[:, :1]).abs() >= tau
    calm = (h - center) @ P + center if project == "all" else h
    draws = torch.where(gated, (h - center + z @ U.T) @ P + center, calm)
    return aggregate.reference(draws @ head.weight.double().T + head.bias.double(), rule)


@given(data=st.data())
def test_linear_head_follows_the_paper_draw_for_draw(instruction_set, either_product, data):
    d, classes = data.draw(st.tuples(some.widths, st.sampled_from([1, 2, 10, 37, 128, 129, 4000])))
    k, rows = min(d, data.draw(some.ranks)), data.draw(st.sampled_from([0, 1, 5, 48, 67]))
    samples = data.draw(st.sampled_from([1, 2, 3, 5, 11, 16]))
    h = data.draw(some.tensors([rows, d], data.draw(some.dtypes)))
    U, center, head = basis(d, k), torch.randn(d), nn.Linear(d, classes)
    head.requires_grad_(data.draw(st.booleans()))
    alpha, tau = data.draw(st.tuples(st.sampled_from([0, 0.6, 1]), st.sampled_from([0, 0.9, 50])))
    project, rule = data.draw(st.tuples(st.sampled_from(["gated", "all"]), some.rules))
    settings = {"alpha": alpha, "tau": tau, "center": center, "project": project}
    found = ff.project_smooth(
        h, U, head, sigma=2.0, samples=samples, aggregate=rule, generator=seeded(), **settings
    )
    seed = noise.draw_seed(seeded(), h.device)
    z = 2 * noise.normals(seed, range(samples), rows, k, torch.float64)
    z = z[:1] / math.sqrt(samples) if rule == "logits" else z
    assert found.dtype == h.dtype
    assert_matches(found.detach(), as_printed(h, U, head, z, rule=rule, **settings).detach())


@pytest.mark.parametrize("shape", [(256, 512), (3, 7, 67), (67,), (0, 67)])
def test_default_is_the_plain_projection(device, shape):
    h, U = torch.randn(shape, device=device), basis(shape[-1], 4, device)
    torch.testing.assert_close(ff.project_smooth(h, U), h - h @ U @ U.T)


def test_mean_feature_has_the_spread_of_a_mean_of_draws(device):
    h, U = torch.zeros(20_000, 16, device=device), basis(16, 2, device)
    found = ff.project_smooth(h, U, alpha=0.5, sigma=3.0, samples=9)
    assert (found @ U).std().item() == pytest.approx(0.5 * 3.0 / 3, rel=0.02)
    assert (found - found @ U @ U.T).abs().max() < 1e-5


@pytest.mark.parametrize("rule", aggregate.RULES)
@pytest.mark.parametrize(("tau", "project"), [(0.0, "gated"), (0.7, "gated"), (0.7, "all")])
def test_other_heads_are_called_once_and_agree_with_the_fused_one(device, rule, tau, project):
    h, U, linear = torch.randn(2, 6, 12, device=device), basis(12, 3, device), nn.Linear(12, 4)
    linear.to(device)
    calls = []

    def head(features):
        calls.append(len(features))
        return linear(features)

    settings = {"alpha": 0.3, "tau": tau, "samples": 5000, "aggregate": rule, "project": project}
    found = ff.project_smooth(h, U, head, **settings)
    torch.testing.assert_close(
        found, ff.project_smooth(h, U, linear, **settings), atol=0.04, rtol=0
    )
    gated = int(((h @ U[:, 0]).abs() >= tau).sum())
    assert calls == [5000 * gated + 12 - gated]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("classes", [None, 5])
@pytest.mark.parametrize("rows", [3, 60])
def test_common_cpu_calls_do_not_fall_back_to_the_slow_way(mode, classes, rows):
    h, head = torch.randn(rows, 8, requires_grad=True), classes and nn.Linear(8, classes)
    with mode(), mock.patch("fastforget.ops.project_smooth.check_basis") as slow_way:
        ff.project_smooth(h, basis(8, 2), head, alpha=0.5, tau=0.5)
    slow_way.assert_not_called()


def test_out_and_a_weight_that_is_a_buffer_do_not_either():
    h, U, head = torch.randn(5, 8), basis(8, 2), nn.Linear(8, 3)
    del head.weight
    head.register_buffer("weight", torch.randn(3, 8))
    with mock.patch("fastforget.ops.project_smooth.check_basis") as slow_way:
        ff.project_smooth(h, U, head, aggregate="logits", out=(out := torch.empty(5, 3)))
    slow_way.assert_not_called()
    torch.testing.assert_close(out, head(h - h @ U @ U.T))


@pytest.mark.parametrize("project", ["gated", "all"])
@pytest.mark.parametrize("samples", [1, 3, 16])
@pytest.mark.parametrize("rows", [2, 30, 60])
@pytest.mark.parametrize(("d", "dtype"), [(16, torch.float32), (131, torch.bfloat16)])
@torch.no_grad()
def test_a_row_does_not_depend_on_whether_others_are_gated(d, dtype, rows, samples, project):
    h, U, head = (x.to(dtype) for x in (torch.randn(rows, d), torch.eye(d, 2), nn.Linear(d, 10)))
    settings = {"alpha": 0.5, "tau": 1.0, "samples": samples, "project": project}
    for own in (0.3, 5.0):
        found = []
        for others in (0.3, 5.0):
            h[0, 0], h[1:, 0] = own, others
            found.append(ff.project_smooth(h, U, head, generator=seeded(), **settings)[0])
        assert torch.equal(*found)


@torch.no_grad()
def test_a_weight_set_on_the_instance_is_the_one_used():
    h, U, head = torch.randn(5, 8), basis(8, 2), nn.Linear(8, 3)
    vars(head)["weight"] = torch.randn(3, 8)
    found = ff.project_smooth(h, U, head, aggregate="logits")
    torch.testing.assert_close(found, head(h - h @ U @ U.T))


def test_hooks_on_a_linear_head_run():
    h, U, head = torch.randn(5, 8), basis(8, 2), nn.Linear(8, 3)
    head.register_forward_hook(lambda module, inputs, output: output + 7)
    found = ff.project_smooth(h, U, head, aggregate="logits")
    torch.testing.assert_close(found, head(h - h @ U @ U.T))


@torch.no_grad()
def test_result_depends_on_the_generator_and_not_on_the_threads():
    h, U, head = torch.randn(3001, 200), basis(200, 5), nn.Linear(200, 13)
    before = torch.get_num_threads()

    def run(threads, seed):
        torch.set_num_threads(threads)
        return [ff.project_smooth(h, U, g, alpha=0.5, generator=seeded(seed)) for g in (None, head)]

    one, three, other = run(1, 0), run(3, 0), run(before, 1)
    with ThreadPoolExecutor(2) as pool:
        again = list(pool.map(torch.no_grad()(run), [before] * 2, [0] * 2))
    for results in (three, *again):
        assert all(map(torch.equal, one, results))
    assert not any(map(torch.equal, one, other))


@pytest.mark.parametrize("kind", ["none", "linear", "callable"])
def test_gradients(device, kind):
    h, U, center = (torch.randn(shape, device=device) for shape in [(5, 6), (6, 2), (6,)])
    linear, grads = nn.Linear(6, 3, device=device), []
    head = {"none": None, "linear": linear, "callable": lambda x: linear(x).tanh()}[kind]

    def call(h, U, center):
        return ff.project_smooth(h, U, head, alpha=0.6, tau=1.0, center=center, generator=seeded())

    for dtype in (torch.float32, torch.float64):
        linear.to(dtype)
        inputs = [x.to(dtype).requires_grad_() for x in (h.clone(), U.clone(), center.clone())]
        leaves = inputs + ([] if head is None else list(linear.parameters()))
        grads.append(torch.autograd.grad(call(*inputs).square().sum(), leaves))
    torch.testing.assert_close(*grads, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [None, 37])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tau": 0.7},
        {"alpha": 0.5, "tau": 0.7},
        {"alpha": 0.5, "tau": 50},
        {"alpha": 0.5, "tau": 0.7, "project": "all"},
    ],
)
@pytest.mark.parametrize(("rows", "d"), [(11, 20), (20, 20), (1, 531)])
def test_fused_gradients_under_a_fixed_basis(device, dtype, classes, settings, rows, d):
    x, center = (torch.randn(shape, device=device).to(dtype) for shape in [(3, rows, d), (d,)])
    U, linear = basis(d, 3, device), classes and nn.Linear(d, classes).to(device, dtype)

    def derivatives(dtype):
        h, head = x.to(dtype).clone().requires_grad_(), linear and linear.to(dtype)
        leaves = [h, *(head.parameters() if head else ())]
        y = ff.project_smooth(h, U, head, center=center, generator=seeded(), **settings)
        grad = torch.linspace(-1, 1, y.numel(), device=device).view_as(y).to(x.dtype).to(dtype)
        first = torch.autograd.grad(y, leaves, grad, retain_graph=True)
        (again,) = torch.autograd.grad(y.square().sum(), h, create_graph=True)
        return *first, *torch.autograd.grad(again.square().sum(), h)

    for found, exact in zip(derivatives(dtype), derivatives(torch.float64), strict=True):
        assert found.dtype == dtype
        assert (found - exact).norm() <= max(1e-5, 2 * torch.finfo(dtype).eps) * exact.norm()


@given(data=st.data())
def test_gradients_under_a_linear_head_match_float64(instruction_set, either_product, data):
    d, classes, rank, dtype = data.draw(
        st.tuples(some.widths, some.widths, some.ranks, some.dtypes)
    )
    d, classes = data.draw(
        st.sampled_from([(d, classes), (d + 500, classes), (d, 1 + classes % 12)])
    )
    leading = data.draw(st.sampled_from([[], [1], [48], [2, 5], [49], [3, 37]]))
    shapes = [[*leading, d], [classes, d], [classes], [*leading, classes]]
    scales = [data.draw(st.sampled_from([1.0, 30.0])), d**-0.5, 1.0, 1.0]
    *values, grad = (
        data.draw(some.tensors(s, dtype, scale=x)) for s, x in zip(shapes, scales, strict=True)
    )
    needed = data.draw(st.lists(st.booleans(), min_size=3, max_size=3).filter(any))
    settings = {
        "U": basis(d, min(d, rank)).contiguous(),
        "center": data.draw(st.none() | some.tensors([d])),
        "alpha": data.draw(st.sampled_from([0.4, 1.0])),
        "tau": scales[0] * data.draw(st.sampled_from([0, 0.9, 50])),
        "samples": data.draw(st.sampled_from([1, 2, 5, 19])),
        "aggregate": data.draw(st.just("probs") | some.rules),
        "project": data.draw(st.sampled_from(["gated", "all"])),
    }

    def derivatives(dtype):
        h, weight, bias = (
            nn.Parameter(x.to(dtype), n) for x, n in zip(values, needed, strict=True)
        )
        head = nn.Linear(1, 1)
        head.weight, head.bias = weight, bias
        y = ff.project_smooth(h, head=head, generator=seeded(), **settings)
        leaves = [x for x in (h, weight, bias) if x.requires_grad]
        return y.detach(), *torch.autograd.grad(y, leaves, grad.to(dtype))

    # A draw's share is an exp of its logits, whose rounding in float32 grows with their size.
    for found, exact in zip(derivatives(dtype), derivatives(torch.float64), strict=True):
        error = 1e-5 * scales[0] * max(scales[0], exact.abs().max().item())
        torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=error)


# Each way through the kernels: by rows or by weights, with turned weights, in several parts, and
# with operands that threads share.
HEADS = [
    (1, 1100, 700),
    (7, 33, 3000),
    (101, 1031, 150),
    (385, 1031, 150),
    (385, 1031, 530),
    (900, 21, 47),
    (2500, 9, 3),
    (385, 1031, 1101),
    (9, 131, 9001),
    (70, 50, 2777),
    (61, 97, 257),
]


def head_derivatives(h, U, head, **settings):
    h = h.detach().requires_grad_()
    y = ff.project_smooth(h, U, head, generator=seeded(), **settings)
    grad = torch.randn(y.shape, generator=seeded()).bfloat16().half().to(y.dtype)
    return y.detach(), *torch.autograd.grad(
        y, [h, *(p for p in head.parameters() if p.requires_grad)], grad
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("alpha", "samples"), [(1.0, 1), (0.5, 1), (0.5, 3)])
@pytest.mark.parametrize(("rows", "d", "classes"), HEADS)
def test_large_heads_and_many_rows(instruction_set, rows, d, classes, alpha, samples, dtype):
    h, U, head = torch.randn(rows, d).to(dtype), basis(d, 5), nn.Linear(d, classes).to(dtype)
    U = U.to(dtype) if rows % 2 else U
    settings = {"alpha": alpha, "samples": samples, "tau": 0.0 if rows == 1 else 0.6}
    found = head_derivatives(h, U, head, **settings)
    for own, exact in zip(
        found, head_derivatives(h.double(), U, head.double(), **settings), strict=True
    ):
        assert (own - exact).abs().max() <= max(2e-5, torch.finfo(dtype).eps) * exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("rows", "d", "classes"), HEADS)
def test_gradients_do_not_depend_on_the_threads(rows, d, classes, trained, dtype):
    h, U, head = (x.to(dtype) for x in (torch.randn(rows, d), basis(d, 5), nn.Linear(d, classes)))
    head.requires_grad_(trained)
    found = []
    for threads in (3, 1, torch.get_num_threads()):
        torch.set_num_threads(threads)
        found.append(head_derivatives(h, U, head, alpha=0.5, tau=0.5, samples=5))
    assert all(map(torch.equal, *found[:2]))


@pytest.mark.parametrize("of_basis", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "d", "rank", "classes"), [(500, 1024, 8, 512), (100, 64, 49, 10), (20, 64, 49, 10)]
)
def test_a_basis_in_several_parts_under_a_bfloat16_head(rows, d, rank, classes, of_basis):
    h, head = torch.randn(rows, d).bfloat16(), nn.Linear(d, classes).bfloat16()
    U, threads = basis(d, rank).to(of_basis), torch.get_num_threads()
    torch.set_num_threads(3)
    found = ff.project_smooth(h, U, head, alpha=0.5, samples=2, generator=seeded())
    torch.set_num_threads(threads)
    exact = ff.project_smooth(h.double(), U, head, alpha=0.5, samples=2, generator=seeded())
    assert_matches(found.detach(), exact.detach())


def test_a_head_is_trained_from_rows_that_its_result_replaces():
    h, U, head = torch.randn(5, 8), basis(8, 2), nn.Linear(8, 8)
    losses = [ff.project_smooth(x, U, head, out=out)[0, 0] for x, out in [(h * 1, None), (h, h)]]
    torch.testing.assert_close(*(torch.autograd.grad(loss, head.weight) for loss in losses))


@pytest.mark.parametrize("classes", [None, 5])
def test_gradients_that_are_batched_zero_or_under_autocast(device, either_product, classes):
    h, U = torch.randn(50, 8, device=device, requires_grad=True), basis(8, 2, device)
    head = classes and nn.Linear(8, classes, device=device)

    def call(x):
        return ff.project_smooth(x, U, head, tau=0.5)

    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(call, h, vectorize=True), jacobian(call, h))
    assert not torch.autograd.grad(call(h).sgn().sum(), h)[0].any()
    loss = call(h).square().sum()
    with torch.autocast(device, torch.bfloat16):
        found = torch.autograd.grad(loss, h, create_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(loss, h))


@pytest.mark.parametrize("rows", [3, 60])
def test_what_a_gradient_does_not_read_may_change_or_come_from_inference(
    device, either_product, rows
):
    x, U = torch.randn(rows, 8, device=device, requires_grad=True), basis(8, 2, device)
    head, center = nn.Linear(8, 3, device=device), torch.zeros(8, device=device)

    def loss(h):
        return ff.project_smooth(h, U, head, alpha=0.5, center=center, generator=seeded())[0, 0]

    expected = torch.autograd.grad(loss(x), [x, head.weight])
    with torch.inference_mode():
        features = x * 1
    torch.testing.assert_close(torch.autograd.grad(loss(features), head.weight)[0], expected[1])
    head.requires_grad_(False)
    found = loss(h := x * 1)
    h.relu_(), center.add_(1)
    torch.testing.assert_close(torch.autograd.grad(found, x, retain_graph=True)[0], expected[0])
    with pytest.raises(RuntimeError, match="in place"):
        torch.autograd.grad(found, x, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_heads_gradient_survives_features_that_are_large_along_the_basis(
    device, either_product, dtype
):
    U, head = basis(64, 2, device), nn.Linear(64, 5).to(device, dtype)
    h, grads = (torch.randn(200, 64, device=device) + 300 * U[:, 0]).to(dtype), []
    for own in (dtype, torch.float64):
        y = ff.project_smooth(h.to(own), U, head.to(own))
        grads += torch.autograd.grad(y[:, 0].sum(), head.weight)
    assert (grads[0] - grads[1]).norm() < torch.finfo(dtype).eps * grads[1].norm()


def test_the_directions_gradient_does_not_depend_on_the_threads():
    h, U, head = torch.randn(700, 40, requires_grad=True), basis(40, 5), nn.Linear(40, 33)
    arguments = [
        x.detach() for x in (head(h), head(h).log_softmax(1), head(h), h @ U, (head.weight @ U).T)
    ]
    settings = (torch.tensor([1]), -0.5, 0.3, False, 0.5, 9, "probs", True)
    found = []
    for threads in (3, torch.get_num_threads()):
        torch.set_num_threads(threads)
        found.append(smooth.smooth_backward(*arguments, *settings))
    assert torch.equal(*found)


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_a_masked_class_leaves_gradients_finite(alpha):
    h, head = torch.randn(5, 8, requires_grad=True), nn.Linear(8, 4)
    head.bias.data[2] = -torch.inf
    ff.project_smooth(h, basis(8, 2), head, alpha=alpha)[:, 0].sum().backward()
    assert h.grad.isfinite().all() and h.grad.any()


@pytest.mark.parametrize("rows", [8, 60])
def test_checkpointing_differentiates_the_draws_that_it_makes_again(either_product, rows):
    h, U, head = torch.randn(rows, 32, requires_grad=True), basis(32, 3), nn.Linear(32, 10)

    def call(h, generator):
        return ff.project_smooth(h, U, head, alpha=0.5, sigma=10.0, generator=generator)[:, 0].sum()

    leaves, generator = [h, *head.parameters()], seeded()
    found = torch.autograd.grad(checkpoint(call, h, seeded(), use_reentrant=False), leaves)
    call(h, generator)  # checkpointing rewinds only the default generator
    torch.testing.assert_close(found, torch.autograd.grad(call(h, generator), leaves))


def test_checkpointing_differentiates_the_gates_that_it_finds_again():
    h, U = torch.randn(32, 16, requires_grad=True), basis(16, 3)

    def call(h, generator):
        return ff.project_smooth(h * torch.randn(h.shape, generator=generator), U, tau=0.6).sum()

    generator = seeded()
    found = torch.autograd.grad(checkpoint(call, h, seeded(), use_reentrant=False), h)
    call(h, generator)
    torch.testing.assert_close(found, torch.autograd.grad(call(h, generator), h))


@pytest.mark.parametrize("rows", [8, 60])
@pytest.mark.parametrize(("alpha", "tau"), [(1.0, 0.5), (0.5, 0.5), (0.5, 50.0)])
def test_nothing_unwritten_is_saved_for_the_gradient(rows, alpha, tau):
    h, U, head = torch.randn(rows, 32, requires_grad=True), basis(32, 3), nn.Linear(32, 10)
    saved = []
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        assert h.new_empty(1).isnan()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            ff.project_smooth(h, U, head, alpha=alpha, tau=tau)
    finally:
        torch.use_deterministic_algorithms(False)
    assert saved and all(x.isfinite().all() for x in saved)


@pytest.mark.parametrize("rule", ["probs", "lse"])
@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_a_nan_row_and_no_other_has_a_nan_gradient(rule, alpha):
    h, head = torch.randn(5, 8), nn.Linear(8, 4).requires_grad_(False)
    h[2, 0] = torch.nan
    y = ff.project_smooth(h.requires_grad_(), basis(8, 2), head, alpha=alpha, aggregate=rule)
    assert torch.autograd.grad(y.sum(), h)[0].isnan().any(1).tolist() == [0, 0, 1, 0, 0]


def test_h_may_be_freed_before_the_gradient_of_a_frozen_head():
    x, U = torch.randn(5, 8, requires_grad=True), basis(8, 2)
    head = nn.Linear(8, 4).requires_grad_(False)
    y = ff.project_smooth(h := x * 1, U, head, aggregate="logits")
    h.data = torch.empty(0)
    expected = torch.autograd.grad(head(x - x @ U @ U.T).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


@pytest.mark.parametrize("classes", [None, 5])
def test_the_default_dtype_changes_nothing(classes):
    h, U, head = torch.randn(4, 8), basis(8, 2), classes and nn.Linear(8, classes)

    def loss(x):
        return ff.project_smooth(x, U, head, alpha=0.5, generator=seeded()).square().sum()

    expected = torch.func.grad(loss)(h)
    torch.set_default_dtype(torch.float64)
    try:
        found = torch.func.grad(loss)(h), *torch.autograd.grad(loss(h.requires_grad_()), h)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, (expected, expected))


def test_backward_in_place_and_under_saved_tensor_hooks():
    x, U = torch.randn(5, 8, requires_grad=True), basis(8, 2)
    with torch.autograd.graph.save_on_cpu():
        h = x * 1
        ff.project_smooth(h, U, out=h).sum().backward()
    torch.testing.assert_close(x.grad, (torch.eye(8) - U @ U.T).sum(0).expand(5, 8))


def test_out_may_overlap_through_another_storage():
    array, U = torch.randn(101, 32).numpy(), basis(32, 2)
    h, out = torch.from_numpy(array[:-1]), torch.from_numpy(array[1:])
    expected = h - h @ U @ U.T
    torch.testing.assert_close(ff.project_smooth(h, U, out=out), expected)


def test_function_transforms():
    h, U = torch.randn(4, 3, 8), basis(8, 2)
    P = torch.eye(8) - U @ U.T
    torch.testing.assert_close(torch.vmap(lambda x: ff.project_smooth(x, U))(h), h @ P)
    torch.testing.assert_close(torch.func.jacfwd(ff.project_smooth)(h[0, 0], U), P)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("classes", [5, 5000])
def test_autocast_does_not_lower_the_precision(device, mode, classes):
    h, U = torch.randn(9, 64, device=device), basis(64, 3, device)
    head = nn.Linear(64, classes, device=device)
    expected = ff.project_smooth(h, U, head, alpha=0.5, generator=seeded())
    with mode(), torch.autocast(device, torch.bfloat16):
        found = ff.project_smooth(h, U, head, alpha=0.5, generator=seeded())
    torch.testing.assert_close(found, expected)


def test_compiles_to_one_graph_with_fresh_noise_for_each_call(device):
    h, U = torch.randn(7, 24, device=device, requires_grad=True), basis(24, 3, device)
    head = nn.Linear(24, 5, device=device)

    def run(h):
        return (
            ff.project_smooth(h, U, tau=0.5),
            ff.project_smooth(h, U, head),
            ff.project_smooth(h, U, torch.tanh, tau=0.5),
            *(ff.project_smooth(h, U, head, alpha=0.5, samples=4) for _ in range(2)),
        )

    found, expected = torch.compile(run, fullgraph=True)(h), run(h)
    torch.testing.assert_close(found[:3], expected[:3])
    assert not torch.equal(*found[3:])
    grads = [
        torch.autograd.grad(sum(x.square().sum() for x in r[:3]), h) for r in (found, expected)
    ]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_out_may_be_h_or_overlap_it(device):
    memory, U = torch.randn(101, 32, device=device), basis(32, 2, device)
    h = memory[:-1]
    expected = h - h @ U @ U.T
    torch.testing.assert_close(ff.project_smooth(h.clone(), U, out=h.T.contiguous().T), expected)
    own = h.clone()
    assert ff.project_smooth(own, U, out=own) is own
    torch.testing.assert_close(own, expected)
    torch.testing.assert_close(ff.project_smooth(h, U, out=memory[1:]), expected)


def test_autograd_notices_a_write_in_place():
    h, weight = torch.randn(4, 8), torch.randn(8, requires_grad=True)
    loss = (h * weight).sum()
    ff.project_smooth(h, basis(8, 2), out=h)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_view_keeps_its_sign():
    h, U = torch.randn(4, 8, dtype=torch.complex64).conj().imag, basis(8, 2)
    torch.testing.assert_close(ff.project_smooth(h, U), h - h @ U @ U.T)


def freed():
    tensor = torch.ones(4, 8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"h": [[1.0] * 8]}, TypeError, "h must be a tensor"),
        ({"h": torch.ones(4, 8).long()}, TypeError, "h must be float32"),
        ({"h": torch.ones(4, 8).to_sparse()}, TypeError, "dense"),
        ({"h": torch.ones(4, 7)}, ValueError, r"got \[4, 7\] and \[8, 2\]"),
        ({"h": torch.tensor(1.0)}, ValueError, "h must have shape"),
        ({"h": freed}, ValueError, "h has no memory"),
        ({"U": torch.ones(8, 0)}, ValueError, "at least 1"),
        ({"U": torch.ones(8, 2, device="meta")}, ValueError, "U is on meta"),
        ({"alpha": 1.5}, ValueError, "alpha"),
        ({"tau": math.nan}, ValueError, "tau"),
        ({"sigma": "1"}, TypeError, "sigma"),
        ({"samples": 0}, ValueError, "samples"),
        ({"samples": 2**40}, ValueError, "samples"),
        ({"samples": 2.0}, TypeError, "samples"),
        ({"aggregate": "mean"}, ValueError, "'probs', 'lse', 'logits'"),
        ({"project": True}, ValueError, "project"),
        ({"center": torch.ones(7)}, ValueError, "center"),
        ({"generator": 3, "alpha": 0.5}, TypeError, "generator"),
        ({"head": torch.ones(3, 8)}, TypeError, "head must be"),
        ({"head": nn.Linear(7, 3)}, ValueError, "head maps 7 features"),
        ({"head": lambda x: x.sum(1)}, ValueError, "head must map"),
        ({"out": torch.ones(4, 7)}, ValueError, "out must have shape"),
        ({"out": torch.ones(4, 8).half()}, TypeError, "out must be torch.float32"),
        ({"out": torch.ones(8).expand(4, 8)}, ValueError, "share memory"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = {"h": torch.ones(4, 8), "U": basis(8, 2)} | change
    if arguments["h"] is freed:
        arguments["h"] = freed()
    with pytest.raises(error, match=message):
        ff.project_smooth(**arguments)
