"""Lists the packages. pyproject.toml can find them, or add those it renames, but not both."""

from setuptools import find_packages, setup

found = find_packages(include=["checkpoint*", "dtensor_ext*", "tiletune*"])
setup(packages=[*found, "tiletune.configs", "tiletune.recipes", "tiletune.scripts"])
