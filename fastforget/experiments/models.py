"""Small classifiers for the demo and the benchmarks."""

from collections import OrderedDict

from torch import Tensor, nn

from fastforget.core.extras import extra


def _conv(inputs: int, outputs: int, *, pool: bool = False) -> nn.Sequential:
    # Pooling first leaves a quarter of the work for the normalisation and the ReLU.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        *([nn.MaxPool2d(2)] if pool else []),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_conv(width, width), _conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def small_resnet(channels: int = 3, classes: int = 10, width: int = 16) -> nn.Sequential:
    """A BatchNorm residual network for 28 or 32 pixel images; 191k weights at width 16."""
    return nn.Sequential(
        OrderedDict(
            stem=_conv(channels, width, pool=True),
            down1=_conv(width, 2 * width, pool=True),
            block1=Residual(2 * width),
            down2=_conv(2 * width, 4 * width, pool=True),
            block2=Residual(4 * width),
            top=_conv(4 * width, 8 * width),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(8 * width, classes),
        )
    )


def lenet5(classes: int = 10) -> nn.Sequential:
    """LeNet-5 with ReLU and max pooling, for 28 pixel grey images."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def resnet18(classes: int) -> nn.Module:
    """torchvision's ResNet-18, untrained."""
    return extra("torchvision.models", "experiments").resnet18(num_classes=classes)


def mlp(inputs: int, classes: int = 2, width: int = 64) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, classes),
    )
