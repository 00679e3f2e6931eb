"""Lets queries read a model's weights during `fit` and `evaluate`, which on JAX take them away."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Concatenate

import keras

from keras_pmd._backends import BACKEND_NAME
from keras_pmd.vae.callbacks import RestoreOnError

# One condition serves all models, because a model that held a lock could not be deep-copied.
_CONDITION = threading.Condition()


class WeightAccess:
    """Coordinates the queries of one model with a run, which is a call of `fit` or `evaluate`.

    On JAX, each step of a run consumes the variables' buffers. A query from another thread
    therefore reads the copy that the run keeps from the start of its epoch.
    """

    def __init__(self) -> None:
        self._run: RestoreOnError | None = None
        self._run_thread: int | None = None
        self._reader_threads: list[int] = []

    @contextlib.contextmanager
    def register_run(self, restorer: RestoreOnError) -> Iterator[None]:
        """Enter `restorer` for a run, once the queries that read the variables have returned."""
        if BACKEND_NAME != "jax" or self._run is not None:  # `fit` calls `evaluate`.
            with restorer:
                yield
            return
        thread = threading.get_ident()
        try:
            with restorer:
                with _CONDITION:
                    self._run = restorer
                    self._run_thread = thread
                    _CONDITION.wait_for(lambda: set(self._reader_threads) <= {thread})
                yield
        finally:
            self._run = None

    @contextlib.contextmanager
    def read_weights(self) -> Iterator[None]:
        """Return a context in which the calling thread can read every variable of the model."""
        thread = threading.get_ident()
        with _CONDITION:
            run = self._run
            if run is None:
                self._reader_threads.append(thread)
        if run is None:
            try:
                yield
            finally:
                with _CONDITION:
                    self._reader_threads.remove(thread)
                    _CONDITION.notify_all()
        elif thread == self._run_thread:
            run.model  # noqa: B018  This property syncs the variables with the last step.
            yield
        else:
            with run.snapshot.make_scope():
                yield


def reads_weights[M: keras.Model, **P, R](
    query: Callable[Concatenate[M, P], R],
) -> Callable[Concatenate[M, P], R]:
    """Decorate a method of a model that has a `WeightAccess` as its attribute `weight_access`."""
    if BACKEND_NAME != "jax":
        return query

    @functools.wraps(query)
    def run_query(model: M, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with model.weight_access.read_weights():
            return query(model, *args, **kwargs)

    return run_query
