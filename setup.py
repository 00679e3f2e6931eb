"""Compiles the Cython extension. The rest of the build is declared in pyproject.toml."""

import sys

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "keras_pmd._ext._sum_of_squares",
            ["keras_pmd/_ext/_sum_of_squares.pyx"],
            extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
            # One wheel serves every Python from 3.14 on.
            define_macros=[("Py_LIMITED_API", "0x030E0000")],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
