"""What only a real GPU can show: streams, graph capture and host synchronisation."""

import pytest
import torch

import fastforget as ff
from fastforget.ops.confusion import confusion_backward, confusion_forward
from fastforget.ops.edit import edit
from fastforget.ops.smooth import smooth, smooth_backward

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def every_operator(h, U, head, labels):
    param, mask = h.clone(), ff.saliency_mask([h], "top")
    ff.masked_update_([param], [h], mask, 0.5)
    bits = [mask.bits, ff.saliency_mask([h]).bits]
    smoothing = (h, h[:, :4], U.T, None, -1.0, 0.5, False, 0.0, 1, "probs")
    return [
        ff.project_smooth(h, U, tau=0.5),
        ff.project_smooth(h, U, head),
        ff.project_smooth(h, U, head, alpha=0.5, sigma=1e-6),
        ff.project_smooth(h, U.repeat(1, 4) / 2),
        ff.project_smooth(h, U, torch.tanh),
        ff.saliency_mask([h * 0 + 1e3], "stochastic").bits,
        smooth_backward(h / 16, smooth(*smoothing), *smoothing, True),
        confusion_backward(h, labels, confusion_forward(h, labels), h[0, 0]),
        ff.confusion_loss(h, labels),
        param,
        *bits,
    ]


@torch.no_grad()
def test_operators_run_on_the_current_stream_never_wait_and_can_be_captured():
    h, U = torch.randn(300, 200), torch.linalg.qr(torch.randn(200, 4)).Q
    arguments = [h, U, torch.nn.Linear(200, 10), torch.arange(300) % 200]
    expected = every_operator(*arguments)
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    arguments = [x.to(device) for x in arguments]
    torch.testing.assert_close(
        every_operator(*arguments), expected, check_device=False, atol=1e-4, rtol=1e-4
    )
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()),
    ):
        captured = every_operator(*arguments)
    graph.replay()
    torch.testing.assert_close(captured, expected, check_device=False, atol=1e-4, rtol=1e-4)


def test_a_launch_is_reused_only_for_tensors_like_the_first():
    memory, U = torch.randn(64 * 50 + 1, device="cuda"), torch.eye(64, 3, device="cuda")
    aligned, shifted = memory[:-1].view(50, 64), memory[1:].view(50, 64)
    for h, tau in [(aligned, 0), (aligned, 0.5), (shifted, 1), (aligned.half(), 1)] * 2:
        expected = torch.where(h[:, :1].abs() >= tau, h * (1 - U.sum(1)).to(h.dtype), h)
        torch.testing.assert_close(ff.project_smooth(h, U, tau=tau), expected)
    with pytest.raises(ValueError, match="cpu tensor"):
        edit(aligned, V := U.cpu(), V, None, None, None, None, -1.0, 0.0, False, 0.0)
    memory.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        ff.project_smooth(aligned, U)


def test_every_draw_of_a_graph_is_fresh():
    h, U = torch.zeros(100, 16, device="cuda"), torch.eye(16, 2, device="cuda")
    ff.project_smooth(h, U, alpha=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        noisy = ff.project_smooth(h, U, alpha=0.5)
    first, second = (graph.replay() or noisy.clone() for _ in range(2))
    assert (first != second)[:, :2].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "d", "rank", "classes", "samples"),
    [
        (20_000, 768, 4, 10, 9),
        (301, 200, 7, 2500, 150),
        (5000, 2048, 12, 300, 20),
        (9000, 333, 64, 130, 3),
        (3, 99, 70, 5, 4),
    ],
)
def test_shapes_that_fill_the_gpu(dtype, rows, d, rank, classes, samples):
    h, U = torch.randn(rows, d, device="cuda").to(dtype), torch.linalg.qr(torch.randn(d, rank)).Q
    U, head = U.cuda(), torch.nn.Linear(d, classes).to("cuda", dtype)
    h = h[((h.double() @ U[:, 0].double()).abs() - 0.5).abs() > 1e-4]  # clear of the gate's edge

    def results(dtype):
        x, settings = h.detach().to(dtype).requires_grad_(), {"tau": 0.5, "samples": samples}
        for own, alpha in [(None, 1.0), (head.to(dtype), 1.0), (head, 0.5)]:
            generator = torch.Generator().manual_seed(0)
            y = ff.project_smooth(x, U, own, alpha=alpha, generator=generator, **settings)
            grad = torch.arange(y.numel(), device="cuda").view_as(y).remainder(7).to(dtype) / 64
            yield from (y, *torch.autograd.grad(y, [x, *(own.parameters() if own else ())], grad))

    for found, exact in zip(list(results(dtype)), results(torch.float64), strict=True):
        assert (found - exact).norm() <= max(2e-5, 2 * torch.finfo(dtype).eps) * exact.norm()
