"""Compares `TableVAE`, with its defaults, against baselines in the same run.

Requires `pip install pyod miceforest "lightgbm<4.7" ctgan`, and a directory with penguins.csv and
titanic.csv, as in seaborn's data, and the .mat files of Rayana's ODDS library.
"""

import argparse
import functools
import warnings
from pathlib import Path

import common
import numpy as np
import pandas as pd
from scipy.io import loadmat
from sklearn import datasets
from sklearn.ensemble import IsolationForest, RandomForestClassifier, RandomForestRegressor
from sklearn.impute import IterativeImputer
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler

import keras_pmd as pmd

ODDS_DATASETS = ("cardio", "ionosphere", "mnist", "optdigits", "pendigits", "satimage-2")
TITANIC_COLUMNS = ["survived", "pclass", "sex", "age", "sibsp", "parch", "fare", "embarked", "who"]
TEST_FRACTION = 0.4
MAX_NORMAL_TEST_ROWS = 1000
MISSING_FRACTION = 0.2
COMPLETION_COUNT = 19  # the range of 19 samples is a 90% interval
TIE_BREAKING_NOISE = 1e-9
MAX_MIXTURE_COMPONENTS = 10
SPEED_ROW_COUNTS = (1000, 10_000, 100_000)


def fit_table_vae(table, seed):
    return pmd.TableVAE(random_state=seed, verbose=0).fit(table)


def print_results(title, method_names, rows):
    """Print each `(table name, values)` of `rows` as it arrives, then each method's mean."""
    common.print_header(title, "table", *method_names)
    all_values = []
    for table_name, values in rows:
        all_values.append(values)
        common.print_row(table_name, *(f"{value:.3f}" for value in values))
    common.print_row("mean", *(f"{mean:.3f}" for mean in np.nanmean(all_values, axis=0)))


def print_metric(title, method_names, results, metric):
    """Print one metric of `results`, which is `{table name: {metric: values}}`."""
    rows = [(table_name, metrics[metric]) for table_name, metrics in results.items()]
    print_results(title, method_names, rows)


def load_complete_tables(data_directory):
    """Yield the name and the complete rows of each table."""
    penguins = pd.read_csv(data_directory / "penguins.csv")
    yield "penguins", penguins.dropna().reset_index(drop=True)
    titanic = pd.read_csv(data_directory / "titanic.csv")[TITANIC_COLUMNS]
    yield "titanic", titanic.dropna().reset_index(drop=True)
    for name in ("iris", "wine", "diabetes", "breast_cancer"):
        table = getattr(datasets, f"load_{name}")(as_frame=True).data
        yield name, table.rename(columns=lambda column: "".join(filter(str.isalnum, column)))


class BaselineEncoder:
    """Standardizes numbers and one-hot encodes categories, for the baselines and the metrics."""

    def __init__(self, table):
        numeric_table = table.select_dtypes("number")
        self.numeric_columns = list(numeric_table)
        self.mean = numeric_table.mean()
        self.std = numeric_table.std()
        self.categories = {
            name: np.unique(table[name].dropna()) for name in table if name not in numeric_table
        }
        self.categorical_columns = list(self.categories)

    def encode(self, table):
        blocks = [(table[self.numeric_columns] - self.mean) / self.std]
        for name, labels in self.categories.items():
            one_hot = table[name].to_numpy(object)[:, None] == labels
            blocks.append(np.where(table[[name]].isna(), np.nan, one_hot))
        return np.hstack(blocks)

    def decode(self, x):
        widths = [len(self.numeric_columns), *map(len, self.categories.values())]
        standardized, *one_hot_blocks = np.split(x, np.cumsum(widths)[:-1], axis=1)
        table = pd.DataFrame(standardized, columns=self.numeric_columns) * self.std + self.mean
        for (name, labels), block in zip(self.categories.items(), one_hot_blocks, strict=True):
            table[name] = labels[block.argmax(axis=1)]
        return table


def evaluate_detectors(path, seed, *, is_contaminated):
    """Return each anomaly detector's ROC AUC on one ODDS data set."""
    from pyod.models.vae import VAE

    dataset = loadmat(path)
    x = dataset["X"].astype(float)
    y = dataset["y"].ravel()
    x_train, x_test, y_train, y_test = train_test_split(
        x, y, test_size=TEST_FRACTION, stratify=y, random_state=seed
    )
    if not is_contaminated:
        x_train = x_train[y_train == 0]
    is_scored = (y_test == 1) | (np.cumsum(y_test == 0) <= MAX_NORMAL_TEST_ROWS)
    x_test = x_test[is_scored]
    y_test = y_test[is_scored]
    scaler = StandardScaler().fit(x_train)
    scaled_train = scaler.transform(x_train)
    scaled_test = scaler.transform(x_test)
    anomaly_scores = [
        -fit_table_vae(x_train, seed).score_samples(x_test),
        -IsolationForest(random_state=seed).fit(scaled_train).score_samples(scaled_test),
        NearestNeighbors(n_neighbors=5).fit(scaled_train).kneighbors(scaled_test)[0][:, -1],
        -LocalOutlierFactor(novelty=True).fit(scaled_train).score_samples(scaled_test),
        VAE(random_state=seed, verbose=0).fit(scaled_train).decision_function(scaled_test),
    ]
    return [roc_auc_score(y_test, scores) for scores in anomaly_scores]


def benchmark_anomaly_detection(data_directory, seed, *, is_contaminated):
    title = f"ROC AUC, trained {'with' if is_contaminated else 'without'} anomalies"
    paths = [data_directory / f"{name}.mat" for name in ODDS_DATASETS]
    rows = (
        (path.stem, evaluate_detectors(path, seed, is_contaminated=is_contaminated))
        for path in paths
    )
    print_results(title, ["TableVAE", "IsolationForest", "k-NN", "LOF", "PyOD's VAE"], rows)


def impute_iteratively(incomplete, encoder, regressor, max_iter, seed):
    imputer = IterativeImputer(regressor, max_iter=max_iter, random_state=seed)
    return encoder.decode(imputer.fit_transform(encoder.encode(incomplete)))


def sample_mice_completions(incomplete, encoder, seed):
    import miceforest

    typed = incomplete.astype(dict.fromkeys(encoder.categorical_columns, "category"))
    kernel = miceforest.ImputationKernel(typed, num_datasets=COMPLETION_COUNT, random_state=seed)
    kernel.mice(2)
    return [kernel.complete_data(index) for index in range(COMPLETION_COUNT)]


def pool_completions(completions, encoder):
    """Return the mean of each numeric cell and the mode of each categorical cell."""
    by_row = pd.concat(completions).groupby(level=0)
    modes = {
        name: by_row[name].agg(lambda values: values.mode()[0])
        for name in encoder.categorical_columns
    }
    return by_row[encoder.numeric_columns].mean().assign(**modes)


def average_over_missing(values, incomplete, columns):
    """Average `(rows, columns)` values over the missing cells. Return NaN without columns."""
    if not columns:
        return np.nan
    return np.asarray(values)[incomplete[columns].isna()].mean()


def evaluate_imputers(complete, seed):
    """Mask cells at random, and return each metric's value for each imputer."""
    rng = np.random.default_rng(seed)
    incomplete = complete.mask(rng.random(complete.shape) < MISSING_FRACTION)
    encoder = BaselineEncoder(incomplete)
    numeric = encoder.numeric_columns
    categorical = encoder.categorical_columns
    model = fit_table_vae(incomplete, seed)
    forest = RandomForestRegressor(50, random_state=seed)
    mice_completions = sample_mice_completions(incomplete, encoder, seed)
    imputations = [
        model.impute(incomplete),
        impute_iteratively(incomplete, encoder, regressor=None, max_iter=10, seed=seed),
        impute_iteratively(incomplete, encoder, regressor=forest, max_iter=5, seed=seed),
        pool_completions(mice_completions, encoder),
    ]

    def compute_rmse(imputed):
        errors = (imputed[numeric] - complete[numeric]) / complete[numeric].std()
        return average_over_missing(errors**2, incomplete, numeric) ** 0.5

    def compute_accuracy(imputed):
        is_correct = imputed[categorical].to_numpy(object) == complete[categorical].to_numpy(object)
        return average_over_missing(is_correct, incomplete, categorical)

    def compute_coverage(completions):
        values = np.array([table[numeric].to_numpy(float) for table in (complete, *completions)])
        values += TIE_BREAKING_NOISE * np.random.default_rng(seed).random(values.shape)
        true_values = values[0]
        samples = values[1:]
        is_covered = (samples.min(axis=0) < true_values) & (true_values < samples.max(axis=0))
        return average_over_missing(is_covered, incomplete, numeric)

    vae_completions = model.impute(incomplete, COMPLETION_COUNT)
    return {
        "rmse": [compute_rmse(imputed) for imputed in imputations],
        "accuracy": [compute_accuracy(imputed) for imputed in imputations],
        "coverage": [compute_coverage(vae_completions), compute_coverage(mice_completions)],
    }


def benchmark_imputation(data_directory, seed):
    tables = load_complete_tables(data_directory)
    results = {name: evaluate_imputers(table, seed) for name, table in tables}
    methods = ["TableVAE", "linear", "forests", "miceforest"]
    title = f"RMSE with {MISSING_FRACTION:.0%} missing values, in standard deviations"
    print_metric(title, methods, results, "rmse")
    print_metric("Accuracy of imputed categories", methods, results, "accuracy")
    print_metric("Coverage of 90% intervals", ["TableVAE", "miceforest"], results, "coverage")


def sample_gaussian_mixture(train, encoder, row_count, seed):
    """Sample from the Gaussian mixture whose number of components minimizes the BIC."""
    x = encoder.encode(train)
    mixtures = [
        GaussianMixture(component_count, random_state=seed).fit(x)
        for component_count in range(1, MAX_MIXTURE_COMPONENTS + 1)
    ]
    samples, _ = min(mixtures, key=lambda mixture: mixture.bic(x)).sample(row_count)
    return encoder.decode(samples)


def sample_tvae(train, encoder, row_count, seed):
    from ctgan import TVAE

    tvae = TVAE()
    tvae.set_random_state(seed)
    categorical = encoder.categorical_columns
    tvae.fit(train.astype(dict.fromkeys(categorical, object)), categorical)
    return tvae.sample(row_count)


def compute_discriminator_auc(real, synthetic, seed):
    """Return the cross-validated ROC AUC of a random forest that separates the encoded tables."""
    x = np.vstack([real, synthetic])
    y = np.repeat([0, 1], [len(real), len(synthetic)])
    order = np.random.default_rng(seed).permutation(len(y))
    forest = RandomForestClassifier(random_state=seed)
    return cross_val_score(forest, x[order], y[order], scoring="roc_auc").mean()


def compute_invalid_fraction(train, synthetic):
    """Return the fraction of rows that violate a numeric column's sign or integrality."""
    is_wrongly_negative = (synthetic < 0) & (train >= 0).all()
    is_wrongly_fractional = (synthetic % 1 > 0) & (train % 1 == 0).all()
    return (is_wrongly_negative | is_wrongly_fractional).any(axis=1).mean()


def evaluate_synthesizers(table, seed):
    """Return each metric's value for each synthesizer."""
    train, test = train_test_split(table, test_size=TEST_FRACTION, random_state=seed)
    encoder = BaselineEncoder(train)
    synthetic_tables = [
        fit_table_vae(train, seed).sample(len(test)),
        sample_gaussian_mixture(train, encoder, len(test), seed),
        sample_tvae(train, encoder, len(test), seed),
    ]
    neighbors = NearestNeighbors(n_neighbors=1).fit(encoder.encode(train))

    def compute_median_distance(rows):
        distances, _ = neighbors.kneighbors(encoder.encode(rows))
        return np.median(distances)

    numeric = encoder.numeric_columns
    metrics = {"auc": [], "invalid_fraction": [], "distance_ratio": []}
    for synthetic in synthetic_tables:
        auc = compute_discriminator_auc(encoder.encode(test), encoder.encode(synthetic), seed)
        invalid_fraction = compute_invalid_fraction(train[numeric], synthetic[numeric])
        distance_ratio = compute_median_distance(synthetic) / compute_median_distance(test)
        metrics["auc"].append(auc)
        metrics["invalid_fraction"].append(invalid_fraction)
        metrics["distance_ratio"].append(distance_ratio)
    return metrics


def benchmark_synthesis(data_directory, seed):
    tables = load_complete_tables(data_directory)
    results = {name: evaluate_synthesizers(table, seed) for name, table in tables}
    methods = ["TableVAE", "Gaussian mixture", "TVAE"]
    for metric, title in (
        ("auc", "ROC AUC of a random forest, real against synthetic rows"),
        ("invalid_fraction", "Fraction of invalid rows"),
        ("distance_ratio", "Distance to the training rows, relative to that of the test rows"),
    ):
        print_metric(title, methods, results, metric)


def make_speed_table(row_count, seed):
    """Return a table of two categorical and eight numeric columns, with 5% missing values."""
    rng = np.random.default_rng(seed)
    x = np.tanh(rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 10)))
    table = pd.DataFrame(x + rng.normal(0, 0.2, x.shape)).add_prefix("x")
    table[["x0", "x1"]] = np.array(list("abcd"))[np.digitize(x[:, :2], [-0.5, 0, 0.5])]
    return table.mask(rng.random(x.shape) < 0.05)


def benchmark_speed(data_directory, seed):
    """Time the fit and two queries on generated tables. Each time includes compilation."""
    common.print_header("Seconds", "rows", "fit", "steps", "score_samples", "sample")
    for row_count in SPEED_ROW_COUNTS:
        table = make_speed_table(row_count, seed)
        model, fit_seconds = common.time_call(fit_table_vae, table, seed)
        _, score_seconds = common.time_call(model.score_samples, table)
        _, sample_seconds = common.time_call(model.sample, row_count)
        common.print_row(
            row_count,
            f"{fit_seconds:.1f}",
            model.n_iter_,
            f"{score_seconds:.1f}",
            f"{sample_seconds:.1f}",
        )


JOBS = {
    "anomalies": functools.partial(benchmark_anomaly_detection, is_contaminated=False),
    "contaminated": functools.partial(benchmark_anomaly_detection, is_contaminated=True),
    "imputation": benchmark_imputation,
    "synthesis": benchmark_synthesis,
    "speed": benchmark_speed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("."))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn|miceforest|rdt|ctgan")
    for name in args.jobs:
        JOBS[name](args.data_dir, args.seed)


if __name__ == "__main__":
    main()
