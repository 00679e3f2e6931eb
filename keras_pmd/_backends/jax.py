"""The `Backend` interface for JAX, where a step is a pure function of the variables' values."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import chain

import jax
import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, to_numpy


def compile_pure(
    function: Callable[..., Nest], variables: Sequence[keras.Variable], xla: bool
) -> Callable[..., Nest]:
    @jax.jit
    def call_stateless(values: list[jax.Array], *arguments: Nest) -> Nest:
        scope = keras.StatelessScope(list(zip(variables, values, strict=True)))
        with scope, jax.default_matmul_precision("highest"):  # the default on a GPU is TF32
            return function(*arguments)

    def call_compiled(*arguments: Nest) -> Nest:
        values = [_get_local_replica(variable.value) for variable in variables]
        return to_numpy(call_stateless(values, *arguments))

    return call_compiled


def _get_local_replica(value: jax.Array) -> jax.Array:
    """Return one local copy of a replicated array, so that a query involves no other process."""
    return value.addressable_data(0) if value.is_fully_replicated else value


def _get_values(variables: Iterable[keras.Variable]) -> list[jax.Array]:
    return [variable.value for variable in variables]


def can_compile_xla() -> bool:
    return True


def value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    value, vjp_function = jax.vjp(function, x)
    return value, vjp_function(ops.ones_like(value))[0]


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    return jax.numpy.matmul(a, b, precision="highest")


def disable_autograph(function: Callable[..., Nest]) -> Callable[..., Nest]:
    return function


def enable_x64() -> AbstractContextManager[object]:
    return jax.enable_x64(True)


def wrap_x64_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_forward_pass(*tensors: Tensor) -> tuple[Tensor, Callable[[Tensor], Nest]]:
        return jax.vjp(function, *tensors)

    def run_backward_pass(vjp_function: Callable[[Tensor], Nest], cotangent: Tensor) -> Nest:
        # JAX runs the backward pass after the caller's `enable_x64` context has exited.
        with enable_x64():
            return vjp_function(cotangent)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(run_forward_pass, run_backward_pass)
    return wrapped


def run_step(model: keras.Model, step: Callable[[Nest], Nest], *arguments: Nest) -> Nest:
    state, batch = arguments
    groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
    if len(state) > len(groups):  # only the state of `train_step` has optimizer variables
        groups.insert(2, model.optimizer.variables)
    mapping = list(zip(chain(*groups), chain(*state), strict=True))
    with keras.StatelessScope(mapping, collect_losses=True):
        logs = step(batch)
        return logs, tuple(_get_values(group) for group in groups)


def compute_gradients(
    model: keras.Model, compute_loss: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    weights = model.trainable_variables
    state_variables = [*model.non_trainable_variables, *model.metrics_variables]

    def compute_scaled_loss(weight_values: list[jax.Array]) -> tuple[Tensor, Nest]:
        mapping = list(zip(weights, weight_values, strict=True))
        mapping += [(variable, variable.value) for variable in state_variables]
        with keras.StatelessScope(mapping, collect_losses=True):
            loss = compute_loss()
            new_state = _get_values(state_variables)
        return model.optimizer.scale_loss(loss), (loss, new_state)

    gradients, (loss, new_state) = jax.grad(compute_scaled_loss, has_aux=True)(_get_values(weights))
    for variable, value in zip(state_variables, new_state, strict=True):
        variable.assign(value)
    return loss, gradients


def apply_gradients(model: keras.Model, gradients: list[Tensor], accept: Tensor) -> None:
    weights = model.trainable_variables
    optimizer_variables = model.optimizer.variables
    new_weights, new_optimizer_values = model.optimizer.stateless_apply(
        _get_values(optimizer_variables), gradients, _get_values(weights)
    )
    variables = [*weights, *optimizer_variables]
    for variable, value in zip(variables, [*new_weights, *new_optimizer_values], strict=True):
        variable.assign(jax.numpy.where(accept, value, variable.value))


def read_variable(variable: keras.Variable) -> np.ndarray:
    return np.array(variable.value)


def write_variable(variable: keras.Variable, value: np.ndarray) -> None:
    variable.assign(value)


def is_multiprocess(model: keras.Model) -> bool:
    return jax.process_count() > 1
