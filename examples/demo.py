"""Train a PMDVAE on 5,000 bundled MNIST digits, and plot its latent space. Needs no download."""

import keras
import support

import keras_pmd as pmd


def main():
    args = support.parse_arguments(__doc__, epochs=60)
    epochs = 2 if args.quick else args.epochs
    keras.utils.set_random_seed(0)
    (x, labels), (x_test, _) = support.load_bundled_digits()

    vae = pmd.PMDVAE.dense((784,), latent_dim=2)
    support.train_vae(vae, x, epochs, learning_rate=3e-3)
    print(f"Held-out −log p(x), binarized: {-vae.log_prob(x_test > 0.5).mean():.1f} nats")

    axes = support.create_axes(1, 3)
    pmd.plots.latent_scatter(vae, x, labels, ax=axes[0]).set_title("Latent space")
    pmd.plots.latent_manifold(vae, ax=axes[1]).set_title("Decoded grid")
    pmd.plots.image_grid(vae.sample(100, seed=0), ax=axes[2]).set_title("Generated digits")
    support.save_figure(axes, args, "demo.png")


if __name__ == "__main__":
    support.run_main(main)
