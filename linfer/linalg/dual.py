"""Forward-mode automatic differentiation of NumPy expressions, with dual numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special


def _differentiate_exponent(out: Any, base: Any, exponent: Any) -> Any:
    """Return the derivative of ``out = base**exponent`` in ``exponent``, taking ``log(base)`` as 0 at ``base == 0``."""
    return out * np.log(base + (base == 0))


# For each ufunc, the partial derivative in each argument, as a function of the result and the arguments.
_DERIVATIVE_RULES: dict[Any, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda *_: 1.0, lambda *_: 1.0),
    np.subtract: (lambda *_: 1.0, lambda *_: -1.0),
    np.multiply: (lambda out, a, b: b, lambda out, a, b: a),
    np.divide: (lambda out, a, b: 1 / b, lambda out, a, b: -out / b),
    np.power: (lambda out, a, b: b * a ** (b - 1), _differentiate_exponent),
    np.maximum: (lambda out, a, b: 1.0 * (a >= b), lambda out, a, b: 1.0 * (a < b)),
    np.minimum: (lambda out, a, b: 1.0 * (a <= b), lambda out, a, b: 1.0 * (a > b)),
    np.hypot: (lambda out, a, b: a / out, lambda out, a, b: b / out),
    np.arctan2: (lambda out, a, b: b / (a * a + b * b), lambda out, a, b: -a / (a * a + b * b)),
    np.logaddexp: (lambda out, a, b: np.exp(a - out), lambda out, a, b: np.exp(b - out)),
    np.negative: (lambda *_: -1.0,),
    np.positive: (lambda *_: 1.0,),
    np.absolute: (lambda out, x: np.sign(x),),
    np.square: (lambda out, x: 2 * x,),
    np.sqrt: (lambda out, x: 0.5 / out,),
    np.cbrt: (lambda out, x: 1 / (3 * out * out),),
    np.exp: (lambda out, x: out,),
    np.expm1: (lambda out, x: out + 1,),
    np.log: (lambda out, x: 1 / x,),
    np.log2: (lambda out, x: 1 / (x * np.log(2)),),
    np.log10: (lambda out, x: 1 / (x * np.log(10)),),
    np.log1p: (lambda out, x: 1 / (1 + x),),
    np.sin: (lambda out, x: np.cos(x),),
    np.cos: (lambda out, x: -np.sin(x),),
    np.tan: (lambda out, x: 1 + out * out,),
    np.sinh: (lambda out, x: np.cosh(x),),
    np.cosh: (lambda out, x: np.sinh(x),),
    np.tanh: (lambda out, x: 1 - out * out,),
    np.arcsin: (lambda out, x: 1 / np.sqrt(1 - x * x),),
    np.arccos: (lambda out, x: -1 / np.sqrt(1 - x * x),),
    np.arctan: (lambda out, x: 1 / (1 + x * x),),
    np.arcsinh: (lambda out, x: 1 / np.sqrt(x * x + 1),),
    np.arccosh: (lambda out, x: 1 / np.sqrt(x * x - 1),),
    np.arctanh: (lambda out, x: 1 / (1 - x * x),),
    special.expit: (lambda out, x: out * (1 - out),),
    special.logit: (lambda out, x: 1 / (x * (1 - x)),),
    special.erf: (lambda out, x: np.exp(-x * x) * (2 / np.sqrt(np.pi)),),
    special.ndtr: (lambda out, x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi),),
    special.gammaln: (lambda out, x: special.digamma(x),),
}
_PIECEWISE_CONSTANT_UFUNCS = {
    np.less,
    np.less_equal,
    np.greater,
    np.greater_equal,
    np.equal,
    np.not_equal,
    np.sign,
    np.floor,
    np.ceil,
}


class Dual(np.lib.mixins.NDArrayOperatorsMixin):
    """A value with its partial derivatives, keyed by parameter index. Nesting duals gives second derivatives.

    An operation that would discard the derivatives raises `TypeError`.
    """

    __slots__ = ("partials", "value")

    def __init__(self, value: Any, partials: dict[int, Any]) -> None:
        self.value, self.partials = value, partials

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or not (ufunc in _DERIVATIVE_RULES or ufunc in _PIECEWISE_CONSTANT_UFUNCS):
            return NotImplemented
        values = [get_value(x) for x in inputs]
        out = values[0] ** values[1] if ufunc is np.power else ufunc(*values)  # the operator has fast paths
        if ufunc in _PIECEWISE_CONSTANT_UFUNCS:
            return out
        if not isinstance(out, Dual) and np.iscomplexobj(out):  # the rules hold for real values only
            return NotImplemented
        partials: dict[int, Any] = {}
        for x, rule in zip(inputs, _DERIVATIVE_RULES[ufunc], strict=True):
            if isinstance(x, Dual):
                derivative = rule(out, *values)
                for j, partial in x.partials.items():
                    term = partial if _is_one(derivative) else derivative if _is_one(partial) else derivative * partial
                    partials[j] = partials[j] + term if j in partials else term
        return Dual(out, partials)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.clip and len(args) == 3:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is not np.where:
            return NotImplemented
        condition, (a, b) = get_value(args[0]), (get_partials(x) for x in args[1:])
        partials = {j: np.where(condition, a.get(j, 0.0), b.get(j, 0.0)) for j in {*a, *b}}
        return Dual(np.where(condition, get_value(args[1]), get_value(args[2])), partials)

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError("a Dual cannot be converted to an array, because its derivatives would be lost")

    def __bool__(self) -> bool:
        return bool(self.value)


def _is_one(x: Any) -> bool:
    return type(x) is float and x == 1


def get_value(x: Any) -> Any:
    return x.value if isinstance(x, Dual) else x


def get_partials(x: Any) -> dict[int, Any]:
    return x.partials if isinstance(x, Dual) else {}
