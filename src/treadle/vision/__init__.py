"""Ready image models, as ordinary NNX modules, and pretrained weights."""

from treadle.vision._models import CNN, MLP, Autoencoder, SqueezeNet
from treadle.vision._pretrained import Pretrained, pretrained_resnet18
from treadle.vision._resnet import ResNet18

__all__ = [
    "CNN",
    "MLP",
    "Autoencoder",
    "Pretrained",
    "ResNet18",
    "SqueezeNet",
    "pretrained_resnet18",
]
