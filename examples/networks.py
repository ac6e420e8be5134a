"""The networks that the image examples train, by name."""

import torch
import torch.nn.functional as F
from mnist import Net
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, affine: bool) -> None:
        super().__init__()
        self.stride, self.more = outputs // inputs, outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs, affine=affine)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, features: Tensor) -> Tensor:
        changes = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(features)))))
        if self.more:  # the shortcut has no weights
            features = F.pad(features[..., ::2, ::2], (0, 0, 0, 0, self.more // 2, self.more // 2))
        return F.relu(changes + features)


def resnet20(classes: int, channels: int, affine: bool) -> nn.Module:
    """For small images (He and others, 2016)."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16, affine=affine),
        nn.ReLU(),
        *(Residual(widths[at], widths[at + 1], affine) for at in range(9)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


def build(name: str, classes: int, size: int, channels: int = 3, affine: bool = True) -> nn.Module:
    """`cnn`, `resnet20`, or any of torchvision's classifiers, whose norms are always `affine`."""
    if name == "cnn":
        model = Net(classes, channels, size)
    elif name == "resnet20":
        model = resnet20(classes, channels, affine)
    else:
        from torchvision import models

        if name not in (known := models.list_models(models)):
            raise SystemExit(f"{name} is not cnn, resnet20, or one of {', '.join(known)}.")
        if channels != 3:
            raise SystemExit(f"{name} takes colour images; for IDX files use cnn or resnet20.")
        options = {"aux_logits": False} if name in ("googlenet", "inception_v3") else {}
        options |= {"image_size": size} if name.startswith("vit_") else {}
        model = models.get_model(name, num_classes=classes, **options)
    return model.to(memory_format=torch.channels_last)
