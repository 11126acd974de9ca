"""Ready image models, as ordinary NNX modules."""

from treadle.vision._models import CNN, MLP, Autoencoder, SqueezeNet

__all__ = ["CNN", "MLP", "Autoencoder", "SqueezeNet"]
