"""Small, real data sets. ``describe`` gives each one's columns, source and licence."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from .errors import LinferError, suggest_name

_INSTALLED_DIRECTORY = Path(__file__).parent / "_datasets"
_CHECKOUT_DIRECTORY = Path(__file__).parents[1] / "datasets"
_DATA_DIRECTORY = _INSTALLED_DIRECTORY if _INSTALLED_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY


def names() -> list[str]:
    """Return the sorted names of the data sets."""
    return sorted(path.stem for path in _DATA_DIRECTORY.glob("*.csv"))


def load(name: str) -> pd.DataFrame:
    """Load the data set ``name`` as a new pandas frame."""
    return pd.read_csv(_DATA_DIRECTORY / f"{_validate_name(name)}.csv", keep_default_na=False, na_values=[""])


def describe(name: str) -> str:
    """Return the description of the data set ``name``: its columns, source and licence."""
    text = (_DATA_DIRECTORY / "README.md").read_text(encoding="utf-8")
    return text.split(f"\n## {_validate_name(name)}\n")[1].split("\n## ")[0].strip()


def _validate_name(name: str) -> str:
    """Return ``name``, or raise `LinferError` if no data set has it."""
    if name not in names():
        raise LinferError(f"There is no data set {name!r}. {suggest_name(str(name), names())}")
    return name
