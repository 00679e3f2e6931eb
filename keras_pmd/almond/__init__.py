"""ALMOND: Qiu and Wang, "Adaptive Latent Modeling and Optimization via Neural Networks and
Langevin Diffusion".

The symbols are the same throughout the package:

    x     The observations: n examples, each a row of p values or a group of rows.
    U     An example's latent value, of length q. q equals p except in a mixed model.
    Z     The latent code, of length d, which is a mixture of K Gaussians. U = h(Z).
    v     U on the link's scale, in standardized units.
    η     The linear predictor of a value: offset + fixed @ effects + random @ v.
    b, r  The numbers of examples in a block, and of values in each example.
    k     The number of fixed effects β.
    m     The number of points for each example.
"""

from keras_pmd.almond.data.observations import Observations
from keras_pmd.almond.model import ALMOND

__all__ = ["ALMOND", "Observations"]
