"""Backend-specific operations. No other package imports TensorFlow, JAX or Torch."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, cast

import keras
import numpy as np

from keras_pmd._arrays import Nest, Tensor
from keras_pmd._checks import check_choice


class Backend(Protocol):
    """The interface that the modules `tensorflow`, `jax` and `torch` implement."""

    def compile_pure(
        self, function: Callable[..., Nest], variables: Sequence[keras.Variable], xla: bool
    ) -> Callable[..., Nest]:
        """Compile a function of tensors to a function of NumPy arrays.

        Each call reads the current values of `variables` and modifies no variable. `xla` selects
        XLA on TensorFlow; JAX always uses XLA, and Torch runs eagerly.
        """

    def can_compile_xla(self) -> bool:
        """Return whether the process has the resources to compile another function with XLA."""

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute `function(x)` and the gradient of its sum with respect to `x` in one pass."""

    def matmul_full_precision(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute `a @ b` without the rounding to TF32 that a GPU may apply."""

    def run_step(self, model: keras.Model, step: Callable[[Nest], Nest], *arguments: Nest) -> Nest:
        """Call `step(batch)` with the backend's calling convention for `train_step`.

        `arguments` are those of `train_step` or `test_step`: `(state, batch)` on JAX, and
        `(batch,)` on the other backends. The result is what that method must return.
        """

    def compute_gradients(
        self, model: keras.Model, compute_loss: Callable[[], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the loss and its gradients, which include the optimizer's loss scale."""

    def apply_gradients(self, model: keras.Model, gradients: list[Tensor], accept: Tensor) -> None:
        """Apply `gradients` with the model's optimizer if the boolean scalar `accept` is true."""

    def read_variable(self, variable: keras.Variable) -> np.ndarray:
        """Return the value of `variable` with minimal overhead. Call it only between steps."""

    def write_variable(self, variable: keras.Variable, value: np.ndarray) -> None:
        """Assign `value` to `variable` with minimal overhead. Call it only between steps."""

    def is_multiprocess(self, model: keras.Model) -> bool:
        """Return whether training of `model` is distributed over several processes."""

    def disable_autograph(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """Exclude `function` from AutoGraph's source transformation, which is slow."""

    def enable_x64(self) -> AbstractContextManager[object]:
        """Return a context in which the backend does not downcast 64-bit arrays."""

    def wrap_x64_gradient(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap `function` so that its backward pass does not downcast 64-bit tensors."""


BACKEND_NAME = check_choice("KERAS_BACKEND", keras.config.backend(), ("tensorflow", "jax", "torch"))
backend = cast(Backend, importlib.import_module(f"{__name__}.{BACKEND_NAME}"))


@functools.cache
def runs_on_cpu(name: str = BACKEND_NAME) -> bool:
    """Return whether `name` is the active backend and its default device is a CPU."""
    return name == BACKEND_NAME and keras.distribution.list_devices()[0].startswith("cpu")


def count_replicas(model: keras.Model) -> int:
    """Return the number of replicas that run each step. JAX and Torch count as one replica."""
    return model.distribute_strategy.num_replicas_in_sync if BACKEND_NAME == "tensorflow" else 1
