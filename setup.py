"""What goes into the wheel. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # The configs are installed inside the package, so that they can be found by name.
    packages=[*find_packages(include=["detcap", "detcap.*"]), "detcap.configs"],
    package_dir={"detcap": "detcap", "detcap.configs": "configs"},
    py_modules=["detcap_cli"],
)
