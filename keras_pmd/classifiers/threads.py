"""Limits the number of BLAS threads during `fit`."""

from contextlib import AbstractContextManager

import scipy.sparse
from threadpoolctl import ThreadpoolController

from keras_pmd.classifiers.problem import Matrix

# Below this cost of a Gram matrix, n · d², BLAS threads slow a Newton step down.
_MIN_MULTITHREADED_FLOPS = 2**30
# Constructing a controller scans the loaded libraries, so all fits share one.
_CONTROLLER = ThreadpoolController()


def limit_blas_threads(X: Matrix) -> AbstractContextManager[object]:
    """Return a context that limits BLAS to one thread, unless `X` is large and dense."""
    is_small = scipy.sparse.issparse(X) or X.size * X.shape[1] < _MIN_MULTITHREADED_FLOPS
    return _CONTROLLER.limit(limits=1 if is_small else None, user_api="blas")
