"""Checks the docstrings of the public classes and functions, and runs their examples."""

import doctest
import inspect
import re

import keras
import numpy as np
import pytest
from helpers import ROOT, make_networks, make_patterns

import keras_pmd as pmd

DOCUMENTED_NAMES = set(re.findall(r"`(?:\w+\.)?(\w+)", (ROOT / "docs/api.md").read_text()))


def iterate_documented_members(module):
    """Yield the public objects that `module` defines and that docs/api.md names."""
    for name in getattr(module, "__all__", None) or vars(module):
        member = getattr(module, name)
        is_defined_in_module = getattr(member, "__module__", "").startswith(module.__name__)
        if is_defined_in_module and not name.startswith("_") and name in DOCUMENTED_NAMES:
            yield member


def iterate_public_objects():
    for name in pmd.__all__:
        value = getattr(pmd, name)
        if inspect.ismodule(value):
            yield from iterate_documented_members(value)
        else:
            yield value


def make_doctest_globals():
    """Return the names that a docstring's example may use without defining them."""
    encoder, decoder = make_networks(num_particles=10)
    vae = pmd.PMDVAE(encoder, decoder)
    vae.compile("adam", jit_compile=False)
    return {
        "np": np,
        "keras": keras,
        "pmd": pmd,
        "x": make_patterns(100),
        "encoder": encoder,
        "decoder": decoder,
        "vae": vae,
    }


def get_name(value):
    return value.__name__


PUBLIC_OBJECTS = list(iterate_public_objects())
PUBLIC_CLASSES = [value for value in PUBLIC_OBJECTS if inspect.isclass(value)]
OBJECTS_WITH_EXAMPLES = [value for value in PUBLIC_OBJECTS if ">>>" in (value.__doc__ or "")]


@pytest.mark.parametrize("value", PUBLIC_OBJECTS, ids=get_name)
def test_docstring_names_every_parameter(value):
    assert value.__doc__
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            assert parameter.name in value.__doc__


@pytest.mark.parametrize("value", PUBLIC_CLASSES, ids=get_name)
def test_class_docstring_has_example(value):
    assert ">>>" in value.__doc__


@pytest.mark.parametrize("value", OBJECTS_WITH_EXAMPLES, ids=get_name)
def test_docstring_example_passes(value):
    example = doctest.DocTestParser().get_doctest(
        value.__doc__, make_doctest_globals(), value.__name__, filename=None, lineno=None
    )
    assert not doctest.DocTestRunner().run(example).failed
