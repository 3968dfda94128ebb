"""What only a real GPU can show: streams, graph capture and host synchronisation."""

import copy

import pytest
import torch

import fastforget as ff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def every_operator(h, U, head, labels):
    param, mask = h.clone(), ff.saliency_mask([h], "top")
    ff.masked_update_([param], [h], mask, 0.5)
    bits = [mask.bits, ff.saliency_mask([h]).bits]
    return [
        ff.project_smooth(h, U, tau=0.5),
        ff.project_smooth(h, U, head),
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


def test_jobs_follow_the_model_to_the_gpu(backdoor, fashion):
    model = copy.deepcopy(backdoor.model).cuda()
    result = ff.remove_trigger(model, fashion.calibration, backdoor.trigger)
    assert ff.audit(result, fashion.test, trigger=backdoor.trigger, original=model).passed
    assert ff.audit(
        ff.forget_class(model, fashion.train, 3), fashion.test, classes=3, original=model
    ).passed
