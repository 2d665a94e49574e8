"""Loading of saved results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..io import archive
from .factory import create_results


def load(path: str | os.PathLike[str], functions: Mapping[str, Any] | Iterable[Any] = ()) -> Any:
    """Load results written by ``fit.save(path)``. No code from the file is executed.

    Loaded results support prediction, summaries and tests. Methods that require the training data, such as residuals,
    raise an error.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    functions : dict or list, optional
        User-defined functions that the formula calls, and user-defined family, link or basis classes, matched by name.
    """

    def build_results(model: Any) -> Any:
        if any(len(fit.names) != len(fit.params) for fit in (model.values() if isinstance(model, dict) else [model])):
            raise ValueError("its names and coefficients do not match")
        return create_results(model)

    return archive.read_archive(path, functions, build_results)
