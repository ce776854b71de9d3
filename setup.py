"""Installs configs/ and experiments/ inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

BUNDLED_PACKAGES = {"vit_jax.configs": "configs", "vit_jax.experiments": "experiments"}

setup(
    packages=[*find_packages(include=["vit_jax", "vit_jax.*"]), *BUNDLED_PACKAGES],
    package_dir={"vit_jax": "vit_jax", **BUNDLED_PACKAGES},
    package_data={
        "vit_jax": ["py.typed"],
        "vit_jax.reports": ["*.html"],
        "vit_jax.experiments": ["*.md"],
    },
)
