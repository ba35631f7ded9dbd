"""Builds the operator library against the torch that is importable."""

from setuptools import setup

from build_support.library import LIMITED_API, Build, library

setup(
    ext_modules=[library("torchops._C")],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED_API else {},
)
