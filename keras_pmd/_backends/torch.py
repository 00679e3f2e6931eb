"""The `Backend` interface for Torch, which runs eagerly."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import keras
import numpy as np
import torch
from keras import ops

from keras_pmd._arrays import Nest, Tensor, map_arrays, to_numpy


def compile_pure(
    function: Callable[..., Nest], variables: Sequence[keras.Variable], xla: bool
) -> Callable[..., Nest]:
    def call_stateless(*arguments: Nest) -> Nest:
        with torch.no_grad(), keras.StatelessScope():
            return to_numpy(function(*map_arrays(ops.convert_to_tensor, arguments)))

    return call_stateless


def can_compile_xla() -> bool:
    return True


def value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = function(x)
        (gradient,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
        return value.detach(), gradient


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    settings = torch.backends.cuda.matmul if a.is_cuda else torch.backends.mkldnn.matmul
    if settings.fp32_precision in ("none", "ieee"):
        return a @ b
    return (a.double() @ b.double()).to(a.dtype)


def disable_autograph(function: Callable[..., Nest]) -> Callable[..., Nest]:
    return function


def enable_x64() -> AbstractContextManager[object]:
    return nullcontext()


def wrap_x64_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return function


def run_step(model: keras.Model, step: Callable[[Nest], Nest], *arguments: Nest) -> Nest:
    return step(*arguments)


def compute_gradients(
    model: keras.Model, compute_loss: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    loss = compute_loss()
    weights = [variable.value for variable in model.trainable_variables]
    scaled_loss = model.optimizer.scale_loss(loss)
    gradients = list(torch.autograd.grad(scaled_loss, weights, allow_unused=True))
    if is_multiprocess(model):
        _average_across_processes(gradients)
    return loss.detach(), gradients


def _average_across_processes(gradients: list[Tensor]) -> None:
    """Replace each gradient in place with its mean over all processes."""
    for gradient in gradients:
        if gradient is not None:
            torch.distributed.all_reduce(gradient.div_(torch.distributed.get_world_size()))


def apply_gradients(model: keras.Model, gradients: list[Tensor], accept: Tensor) -> None:
    if accept:
        with torch.no_grad():
            model.optimizer.apply(gradients, model.trainable_variables)


def read_variable(variable: keras.Variable) -> np.ndarray:
    return ops.convert_to_numpy(variable.value)


def write_variable(variable: keras.Variable, value: np.ndarray) -> None:
    variable.assign(value)


def is_multiprocess(model: keras.Model) -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
