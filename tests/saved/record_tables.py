"""Pickles each `TableVAE` fixture that a format's directory lacks, and records its answers.

Run it on TensorFlow: `python tests/saved/record_tables.py tests/saved/format_4/tables`.
"""

import argparse
import json
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tables_helpers import SAVED_TABLES, compute_answers, make_small_estimator  # noqa: E402


def record_fixtures(output_directory):
    """Write the missing fixtures. The files of a released format are never overwritten."""
    output_directory.mkdir(parents=True, exist_ok=True)
    unfitted_path = output_directory / "unfitted.pkl"
    if not unfitted_path.exists():
        unfitted = make_small_estimator().set_output(transform="pandas")
        unfitted_path.write_bytes(pickle.dumps(unfitted))
    for name, make_table in SAVED_TABLES.items():
        path = output_directory / f"{name}.pkl"
        if path.exists():
            continue
        table = make_table()
        model = make_small_estimator().fit(table)
        pickled = pickle.dumps(model)  # before `compute_answers` advances the generator
        answers = compute_answers(model, table)
        path.write_bytes(pickled)
        path.with_suffix(".json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    record_fixtures(parser.parse_args().output_directory)
