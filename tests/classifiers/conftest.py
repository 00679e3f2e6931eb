import numpy as np
import pytest

import keras_pmd as pmd


@pytest.fixture(params=["med", "cpmd"])
def classifier(request):
    """Each estimator in turn, unfitted and with its default parameters."""
    if request.param == "med":
        return pmd.MEDClassifier()
    return pmd.CPMDClassifier(random_state=0)


@pytest.fixture
def binary_data(rng):
    """Features `(120, 4)`, and labels of −1 or 1 from a noisy linear model."""
    X = rng.normal(size=(120, 4))
    scores = X @ [1, -1, 0.5, 0] + rng.normal(size=120)
    return X, np.where(scores > 0.3, 1, -1)
