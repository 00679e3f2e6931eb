"""TableVAE, and the conversion between the columns of a table and the inputs of a PMDVAE."""
