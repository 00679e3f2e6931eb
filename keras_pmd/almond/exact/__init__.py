"""The marginal likelihood in float64, and its deterministic maximization."""
