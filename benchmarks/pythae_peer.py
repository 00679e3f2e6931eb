"""Pythae's IWAE on the architectures of common.py. Requires `pip install pythae`."""

from itertools import pairwise

import numpy as np
import torch
from pythae.models import IWAE, IWAEConfig
from pythae.models.base.base_utils import ModelOutput
from pythae.models.nn import BaseDecoder, BaseEncoder
from torch import nn


def _build_dense_layers(widths):
    """Return a linear layer and a ReLU for each consecutive pair of `widths`."""
    modules = []
    for input_width, output_width in pairwise(widths):
        modules += [nn.Linear(input_width, output_width), nn.ReLU()]
    return modules


class PythaeEncoder(BaseEncoder):
    def __init__(self, architecture, latent_dim):
        super().__init__()
        if architecture == "conv":
            feature_count = 16
            modules = [
                nn.Conv2d(1, 32, 3, stride=2, padding=1),
                nn.ReLU(),
                nn.Conv2d(32, 64, 3, stride=2, padding=1),
                nn.ReLU(),
                nn.Flatten(),
                *_build_dense_layers([7 * 7 * 64, feature_count]),
            ]
        else:
            feature_count = architecture[-1]
            modules = _build_dense_layers([784, *architecture])
        self.body = nn.Sequential(*modules)
        self.mean = nn.Linear(feature_count, latent_dim)
        self.log_var = nn.Linear(feature_count, latent_dim)

    def forward(self, x):
        features = self.body(x)
        return ModelOutput(embedding=self.mean(features), log_covariance=self.log_var(features))


class PythaeDecoder(BaseDecoder):
    def __init__(self, architecture, latent_dim):
        super().__init__()
        if architecture == "conv":
            modules = [
                *_build_dense_layers([latent_dim, 7 * 7 * 64]),
                nn.Unflatten(1, (64, 7, 7)),
                nn.ConvTranspose2d(64, 64, 3, stride=2, padding=1, output_padding=1),
                nn.ReLU(),
                nn.ConvTranspose2d(64, 32, 3, stride=2, padding=1, output_padding=1),
                nn.ReLU(),
                nn.ConvTranspose2d(32, 1, 3, stride=1, padding=1),
            ]
        else:
            modules = _build_dense_layers([latent_dim, *reversed(architecture)])
            modules.append(nn.Linear(architecture[0], 784))
        self.body = nn.Sequential(*modules, nn.Sigmoid())

    def forward(self, z):
        return ModelOutput(reconstruction=self.body(z))


def build_iwae(architecture, latent_dim, num_samples=10, likelihood="bernoulli"):
    """Build an importance-weighted autoencoder that draws `num_samples` samples for each row."""
    config = IWAEConfig(
        input_dim=(1, 28, 28) if architecture == "conv" else (784,),
        latent_dim=latent_dim,
        number_samples=num_samples,
        reconstruction_loss="bce" if likelihood == "bernoulli" else "mse",
    )
    encoder = PythaeEncoder(architecture, latent_dim)
    decoder = PythaeDecoder(architecture, latent_dim)
    return IWAE(config, encoder, decoder)


def make_train_function(iwae, learning_rate=1e-3):
    """Return a minimal Adam training loop, which avoids the overhead of Pythae's trainer.

    The loop takes an iterable of NumPy batches, and optionally an iterator that yields the learning
    rate for each batch.
    """
    optimizer = torch.optim.Adam(iwae.parameters(), learning_rate)
    device = next(iwae.parameters()).device

    def train_on_batches(batches, learning_rates=None):
        for batch in batches:
            if learning_rates is not None:
                optimizer.param_groups[0]["lr"] = next(learning_rates)
            data = torch.from_numpy(batch).to(device).reshape(-1, *iwae.model_config.input_dim)
            optimizer.zero_grad()
            iwae({"data": data}).loss.backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return train_on_batches


def _list_linear_layers(iwae):
    modules = [*iwae.encoder.modules(), *iwae.decoder.modules()]
    return [module for module in modules if isinstance(module, nn.Linear)]


def copy_weights_to_keras(iwae, vae):
    """Copy the weights of Pythae's `iwae` into `vae`, a plain dense VAE of the same shape."""
    weights = []
    for layer in _list_linear_layers(iwae):
        weights += [np.array(layer.weight.detach()).T, np.array(layer.bias.detach())]
    encoder_weight_count = len(vae.encoder.weights)
    vae.encoder.set_weights(weights[:encoder_weight_count])
    vae.decoder.set_weights(weights[encoder_weight_count:])


def copy_weights_from_keras(vae, iwae):
    """Copy the weights of `vae`, a plain dense VAE, into Pythae's `iwae` of the same shape."""
    weights = iter([*vae.encoder.get_weights(), *vae.decoder.get_weights()])
    for layer in _list_linear_layers(iwae):
        layer.weight.data = torch.tensor(next(weights).T).contiguous()
        layer.bias.data = torch.tensor(next(weights))
