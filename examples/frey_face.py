"""Reproduce the thesis' Figure 4.6: the Frey Face manifold, with two Gaussian kernels."""

import math

import keras
import numpy as np
import support

import keras_pmd as pmd

IMAGE_SHAPE = (28, 20)
PIXEL_COUNT = math.prod(IMAGE_SHAPE)


def main():
    args = support.parse_arguments(__doc__, epochs=200)
    epochs = 40 if args.quick else args.epochs
    keras.utils.set_random_seed(0)
    faces = pmd.datasets.load_frey_faces(args.data_dir).reshape(-1, PIXEL_COUNT)
    faces = np.random.default_rng(0).permutation(faces)
    x_test, x = np.split(faces, [len(faces) // 10])

    vae = support.build_dense_vae(PIXEL_COUNT, latent_dim=2, num_particles=2, likelihood="gaussian")
    support.train_vae(vae, x, epochs)
    print(f"Held-out log p(x): {vae.log_prob(x_test).mean():.1f} nats")

    axes = support.create_axes(1, 1, width=6, height=8)
    pmd.plots.latent_manifold(vae, size=12, image_shape=IMAGE_SHAPE, ax=axes)
    support.save_figure(axes, args, "figure_4_6.png")


if __name__ == "__main__":
    support.run_main(main)
