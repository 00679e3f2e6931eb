"""The structure of a PMDVAE's data, and its path from user arguments to the tensors of a step."""
