"""Static checks of the documentation: links, the API reference and method signatures."""

import inspect
import operator
import re

import keras
import pytest
from helpers import ROOT

import keras_pmd as pmd

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API_REFERENCE = (ROOT / "docs/api.md").read_text()


def list_heading_anchors(page):
    """Return the URL fragments that GitHub generates for the headings of a Markdown page."""
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_parameter_defaults(function):
    parameters = inspect.signature(function).parameters
    return [(name, parameter.default) for name, parameter in parameters.items()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?", page.read_text()):
        target = page.parent / path
        assert target.exists(), f"{page.name} links to the missing file {path}."
        if anchor:
            assert anchor in list_heading_anchors(target), f"{path} has no heading #{anchor}."


def test_api_reference_lists_every_public_name():
    assert [name for name in pmd.__all__ if f"`{name}" not in API_REFERENCE] == []


def test_api_reference_matches_signatures():
    for name, arguments in re.findall(r"^\| `([\w.]+)\(([^)]+)\)`", API_REFERENCE, re.MULTILINE):
        parameters = inspect.signature(operator.attrgetter(name)(pmd)).parameters
        for argument in arguments.split(", "):
            key, _, documented_default = argument.partition("=")
            assert key in parameters, f"{name} has no parameter {key}."
            if documented_default:
                expected = repr(parameters[key].default)
                assert documented_default.replace('"', "'") == expected, f"{name}, {key}"


@pytest.mark.parametrize("name", ["compile", "fit", "evaluate", "predict", "train_on_batch"])
def test_overridden_method_has_keras_signature(name):
    expected = list_parameter_defaults(getattr(keras.Model, name))
    assert list_parameter_defaults(getattr(pmd.PMDVAE, name)) == expected
