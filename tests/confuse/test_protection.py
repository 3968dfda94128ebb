import pytest
import torch
from torch import nn

from fastforget.confuse.protection import Protection, mean_usage
from fastforget.core.sources import examples


def plain_inverse(blocks, width, damping):
    blocks = blocks.double()
    ridge = damping * blocks.diagonal(dim1=1, dim2=2).mean() * torch.eye(blocks.shape[1])
    return torch.block_diag(*torch.linalg.inv(blocks + ridge))[:width, :width]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [5, 65, 128])  # one block; two, padded; two of whole kernels
def test_steps_are_the_plain_formula_whichever_columns_the_data_uses(layout, channels):
    model = nn.Sequential(
        *(nn.Conv2d(channels, 6, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(6, 577), nn.ReLU(), nn.Linear(577, 3)),
    ).to(memory_format=layout)
    retained = torch.randn(200, channels, 1, 1)  # all but a kernel's middle sees only padding
    means = mean_usage(model, examples(retained, "retain"))
    protection = Protection(model, means, damping=(0.1, 0.3))

    for x in (retained[:9], torch.randn(9, channels, 2, 2), retained[:9]):
        steps, slope = protection.direction(model(x).square().sum())
        grads = torch.autograd.grad(model(x).square().sum(), protection.weights)
        for name, step, grad in zip(protection.layers, steps, grads, strict=True):
            rows = grad.flatten(1).double()
            S = plain_inverse(means[f"{name}/S"], rows.shape[0], 0.3)
            wanted = S @ rows @ plain_inverse(means[f"{name}/G"], rows.shape[1], 0.1)
            assert (slope * step.flatten(1) - wanted).norm() < 1e-3 * wanted.norm()
            assert step.stride() == grad.stride()
        products = (float((step * grad).sum()) for step, grad in zip(steps, grads, strict=True))
        assert sum(products) == pytest.approx(slope, rel=1e-4)
