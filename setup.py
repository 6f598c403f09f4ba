"""Packaging. Tool settings are in pyproject.toml."""

import pathlib

import setuptools

HERE = pathlib.Path(__file__).parent
CLUSTER = ["distributed>=2025.1"]
SKLEARN = ["scikit-learn>=1.6"]
DOCS = ["furo", "latex2mathml", "myst-parser", "sphinx>=8", "sphinx-external-toc"]

setuptools.setup(
    name="rolling_regret",
    version="0.4.0",
    description="Online learning in JAX, judged by the certified regret of every window.",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=setuptools.find_packages(include=["rolling_regret", "rolling_regret.*"]),
    package_data={
        "rolling_regret": ["py.typed", "__init__.pyi"],
        "rolling_regret.report": ["*.jinja", "*.js"],
        "rolling_regret.data": ["mnist/*"],
    },
    install_requires=(HERE / "requirements.txt").read_text("utf-8").split(),
    extras_require={
        "cluster": CLUSTER,
        "sklearn": SKLEARN,
        "bench": ["osqp", "pandas", "river", "scikit-learn", "statsmodels", "vowpalwabbit"],
        "dev": [
            *CLUSTER,
            *DOCS,
            *SKLEARN,
            "cvxpy",
            "equinox",
            "flax",
            "mypy",
            "pandas",
            "polars",
            "pytest",
            "pytest-xdist",
            "river",
            "ruff",
            "selenium",
        ],
    },
    entry_points={"console_scripts": ["rolling-regret = rolling_regret.cli.main:main"]},
)
