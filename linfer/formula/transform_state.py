"""Fitting of transforms and summaries on partitioned columns, using mergeable sketches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..data.order import compute_quantiles
from ..data.sketches import MAX_SKETCH_VALUES, MomentSketch, QuantileSketch
from ..errors import LinferError
from ..runtime import Array
from .functions import ROW_WISE, StatefulTransform
from .limits import check_degree


@dataclass(eq=False)
class PendingTransform:
    """A sketch of a call's argument, and the function that computes the call's state from the merged sketches."""

    call_id: str
    sketch: Any
    fit: Callable[[Any], Any]

    def __add__(self, other: PendingTransform) -> PendingTransform:
        return replace(self, sketch=self.sketch + other.sketch)


class TransformNotFittedError(BaseException):
    """Interrupts evaluation at the first call without fitted state.

    It is control flow, and derives from `BaseException` so that ``except Exception`` does not catch it.
    """

    def __init__(self, pending_transform: PendingTransform) -> None:
        self.pending_transform = pending_transform


def sketch_transform(
    call_id: str, function: StatefulTransform, x: Array, freq_weights: Array | None, args: Any, kwargs: Any
) -> PendingTransform:
    """Sketch one partition's input ``x`` (n,) of a stateful transform: quantiles for splines, else moments."""
    if x.ndim > 1:
        raise LinferError("on a Dask frame a transform takes one column")
    name = next(name for name, candidate in ROW_WISE.items() if candidate is function)
    if name in ("bs", "ns", "cr", "cc"):
        sketch: Any = QuantileSketch.from_values(x, freq_weights)
    else:
        degree = kwargs.get("degree", args[0] if args else 1) if name == "poly" else 1
        check_degree(degree, 1)
        sketch = MomentSketch.from_values(x, freq_weights, int(degree) + 1)
    return PendingTransform(call_id, sketch, partial(_fit_transform_from_sketch, name, args, kwargs))


def _fit_transform_from_sketch(name: str, args: Any, kwargs: Any, sketch: QuantileSketch | MomentSketch) -> Any:
    """Return the state of the transform ``name`` from the merged ``sketch``."""
    if name in ("cr", "cc") and not sketch.exact:
        raise LinferError(
            f"on a Dask frame {name}() takes at most {MAX_SKETCH_VALUES:,} distinct values. Use s() or bs()"
        )
    return ROW_WISE[name].fit(sketch.values, sketch.counts, *args, **kwargs)


def sketch_summary(call_id: str, function: Any, freq_weights: Array | None, args: Any, kwargs: Any) -> PendingTransform:
    """Sketch one partition's input of a summary such as ``x.mean()``. Raises `LinferError` if it is unsupported."""
    name, instance = getattr(function, "__name__", "this function"), getattr(function, "__self__", None)
    x, *args = (instance, *args) if isinstance(instance, np.ndarray | pd.Series) else args or [None]
    if isinstance(x, np.ndarray | pd.Series) and x.ndim == 1:
        x = pd.Series(x)
        if name in ("min", "max") and not args and not kwargs:
            return PendingTransform(
                call_id, [getattr(x, name)()] if x.notna().any() else [], min if name == "min" else max
            )
        if x.dtype.kind in "fiub" and name in _SKETCHABLE_SUMMARIES and set(kwargs) <= {"ddof", "q"}:
            observed_mask = x.notna().to_numpy()
            values = x.to_numpy(float)[observed_mask]
            freq_weights = None if freq_weights is None else freq_weights[observed_mask]
            is_quantile = name in ("median", "quantile", "percentile")
            sketch: QuantileSketch | MomentSketch
            if is_quantile:
                sketch = QuantileSketch.from_values(values, freq_weights)
            elif len(values):
                sketch = MomentSketch.from_values(values, freq_weights, 2)
            else:
                sketch = MomentSketch(values, values)
            parameter = (
                kwargs.get("q", args[0] if args else 0.5)
                if is_quantile
                else kwargs.get("ddof", int(isinstance(instance, pd.Series)))
            )
            if is_quantile or not args:
                return PendingTransform(call_id, sketch, partial(_compute_summary, name, parameter))
    raise LinferError(f"on a Dask frame {name}() cannot summarise a column in this way. Compute the number beforehand")


_SKETCHABLE_SUMMARIES = ("mean", "sum", "var", "std", "median", "quantile", "percentile")


def _compute_summary(name: str, parameter: Any, sketch: QuantileSketch | MomentSketch) -> Any:
    """Compute the summary ``name`` from the merged ``sketch``. ``parameter`` is ``q`` for quantiles, else ``ddof``."""
    values, counts = sketch.values, sketch.counts
    if isinstance(sketch, QuantileSketch):
        return compute_quantiles(values, counts, np.divide(parameter, 100 if name == "percentile" else 1))
    total = values @ counts
    variance = (values - total / counts.sum()) ** 2 @ counts / (counts.sum() - parameter)
    return {"mean": total / counts.sum(), "sum": total, "var": variance, "std": np.sqrt(variance)}[name]
