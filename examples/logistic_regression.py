"""Bayesian logistic regression of MNIST's 8 against 6, as a posterior over a Keras model."""

import keras
import numpy as np
import support
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import keras_pmd as pmd

QUICK_COMPONENT_COUNT = 5
PLOTTED_DIGIT_COUNT = 10  # of the most certain digits, and of the least certain


def select_sixes_and_eights(images, labels):
    """Return the images of those two digits, and whether each is an 8."""
    is_selected = np.isin(labels, (6, 8))
    return images[is_selected], labels[is_selected] == 8


def compute_metrics(probabilities, y):
    """Return the accuracy and the log loss of the predicted probabilities of `y`."""
    accuracy = np.mean((probabilities > 0.5) == y)
    log_loss = -np.log(np.where(y, probabilities, 1 - probabilities)).mean()
    return accuracy, log_loss


def main():
    args = support.parse_arguments(__doc__, components=30)
    train_split, test_split = support.load_digits(args)
    train_images, y_train = select_sixes_and_eights(*train_split)
    test_images, y_test = select_sixes_and_eights(*test_split)
    component_count = QUICK_COMPONENT_COUNT if args.quick else args.components
    pca = PCA(component_count, whiten=True, random_state=0).fit(train_images)
    x_train = pca.transform(train_images)
    x_test = pca.transform(test_images)

    model = keras.Sequential([keras.Input((component_count,)), keras.layers.Dense(1, "sigmoid")])
    posterior = pmd.weight_posterior(model, x_train, y_train)
    mean, std = posterior.predict(x_test, return_std=True)
    point_estimate = LogisticRegression().fit(x_train, y_train).predict_proba(x_test)[:, 1]

    rows = [
        ["posterior", *compute_metrics(mean[:, 0], y_test)],
        ["scikit-learn's point estimate", *compute_metrics(point_estimate, y_test)],
    ]
    support.print_table("Test set", ["model", "accuracy", "log loss"], rows, decimals=4)
    print(f"\nLog evidence: {posterior.log_evidence:.1f}")

    order = np.argsort(std[:, 0])
    plotted_indices = np.append(order[:PLOTTED_DIGIT_COUNT], order[-PLOTTED_DIGIT_COUNT:])
    axes = pmd.plots.image_grid(test_images[plotted_indices])
    axes.set_title("The posterior's most and least certain digits")
    support.save_figure(axes, args, "logistic_regression.png")


if __name__ == "__main__":
    support.run_main(main)
