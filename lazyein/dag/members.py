# mypy: disable-error-code="empty-body"
"""The members that a lazy tensor shares with a torch tensor. Each has torch's arguments, and calls `dispatch`.

To add one, declare it here under `@_method`, and put `@operation("its name")` on its code in `operations/`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, partial, wraps
from numbers import Number
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor, dtype

from lazyein.dag.dispatch import dispatch
from lazyein.formula.expr import NUMBERS
from lazyein.runtime.eager import F, entry_point, entry_points
from lazyein.tracing.keywords import keywords_of
from lazyein.tracing.lowering import Attribute, meaning_of
from lazyein.tracing.pointwise import is_pointwise
from lazyein.tracing.value import Value


class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


L = TypeVar("L")  # LazyTensor, which is built on this module
Operand = _Shaped | complex | Number
Dims = int | Sequence[int] | None
# In the class, `int`, `bool` and `float` name casts.
Int = int
Flag = bool
Real = float


def _method(signature: F, name: str = "") -> F:
    """Torch's method, property or operator of this name, or of the signature's own."""
    name = name or signature.__name__
    is_operator = name.startswith("__") and name != "__getitem__"
    function = getattr(operator if name.startswith("__") else Tensor, name)
    function = function if callable(function) else Attribute(name)

    @entry_point
    @wraps(signature)
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_operator and not all(hasattr(operand, "shape") or isinstance(operand, NUMBERS) for operand in args):
            return NotImplemented
        return dispatch(function, args, kwargs)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Members.{name}", f"As `torch.Tensor.{name}`."
    return cast(F, method)


def _methods(signature: F, names: str) -> list[F]:
    return [_method(signature, name) for name in names.split()]


def _operators(signature: F, name: str) -> tuple[F, F]:
    """A binary operator, and its reflection."""
    method = _method(signature, f"__{name}__")
    return method, cast(F, lambda self, other: method(other, self))


# The signatures that several members share.
def _unary(self: Members[L]) -> L: ...
def _binary(self: Members[L], other: Operand) -> L: ...
def _weighted(self: Members[L], other: Operand, *, alpha: complex = 1) -> L: ...
def _division(self: Members[L], other: Operand, *, rounding_mode: str | None = None) -> L: ...
def _clamping(self: Members[L], min: Operand | None = None, max: Operand | None = None) -> L: ...
def _pointwise(self: Members[L], *args: Operand | None, **kwargs: Operand | None) -> L: ...
def _reshaping(self: Members[L], *sizes: int | Sequence[int]) -> L: ...
def _triangle(self: Members[L], diagonal: int = 0) -> L: ...
def _reduction(self: Members[L], dim: Dims = None, keepdim: bool = False) -> L: ...
def _accumulation(self: Members[L], dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> L: ...
def _spread(
    self: Members[L], dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> L: ...
def _normalisation(self: Members[L], dim: int, dtype: dtype | None = None) -> L: ...
@overload
def _extreme(self: Members[L]) -> Tensor: ...
@overload
def _extreme(self: Members[L], dim: int, keepdim: bool = False) -> torch.return_types.max: ...
@overload
def _extreme(self: Members[L], other: _Shaped) -> L: ...
def _extreme(self: Any, *args: Any, **kwargs: Any) -> Any: ...
@overload
def _product(self: Members[L], other: Tensor | np.ndarray) -> Tensor: ...
@overload
def _product(self: Members[L], other: _Shaped) -> L: ...
def _product(self: Any, other: Any) -> Any: ...


_pointwise_method = cache(partial(_method, _pointwise))


@entry_points
class Members(Generic[L]):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, keywords_of(func, kwargs))

    # These give a lazy tensor.

    @property
    @_method
    def T(self) -> L: ...
    @property
    @_method
    def mT(self) -> L: ...
    @property
    @_method
    def mH(self) -> L: ...
    @_method
    def transpose(self, dim0: Int, dim1: Int) -> L: ...
    @_method
    def flatten(self, start_dim: Int = 0, end_dim: Int = -1) -> L: ...
    @_method
    def squeeze(self, dim: Dims = None) -> L: ...
    @_method
    def unsqueeze(self, dim: Int) -> L: ...
    @_method
    def diagonal(self, offset: Int = 0, dim1: Int = 0, dim2: Int = 1) -> L: ...
    @_method
    def gather(self, dim: Int, index: _Shaped, *, sparse_grad: Flag = False) -> L: ...
    @_method
    def take_along_dim(self, indices: _Shaped, dim: Int | None = None) -> L: ...
    @_method
    def flip(self, *axes: Int | Sequence[Int], dims: Dims = None) -> L: ...
    @_method
    def roll(self, shifts: Int | Sequence[Int], dims: Dims = ()) -> L: ...
    @_method
    def norm(self, p: Real | str | None = "fro", dim: Dims = None, keepdim: Flag = False, dtype: Any = None) -> L: ...
    @_method
    def count_nonzero(self, dim: Dims = None) -> L: ...
    @_method
    def to(self, *args: dtype | torch.device | str | Int | _Shaped, **kwargs: Any) -> L: ...

    permute, reshape, expand = _methods(_reshaping, "permute reshape expand")
    tril, triu = _methods(_triangle, "tril triu")
    sum, mean, prod, nansum = _methods(_accumulation, "sum mean prod nansum")
    var, std = _methods(_spread, "var std")
    amax, amin, argmax, argmin, logsumexp, any, all = _methods(_reduction, "amax amin argmax argmin logsumexp any all")
    softmax, log_softmax = _methods(_normalisation, "softmax log_softmax")
    trace, detach, conj = _methods(_unary, "trace detach conj")
    half, bfloat16, float, double, cfloat, cdouble = _methods(_unary, "half bfloat16 float double cfloat cdouble")
    bool, byte, char, short, int, long = _methods(_unary, "bool byte char short int long")

    # These compute at once, unless their signature says otherwise.

    max, min = _methods(_extreme, "max min")
    matmul = _method(_product, "matmul")

    @_method
    def topk(self, k: Int, dim: Int = -1, largest: Flag = True, sorted: Flag = True) -> torch.return_types.topk: ...
    @_method
    def diag(self, diagonal: Int = 0) -> Tensor: ...
    @overload
    def nonzero(self, as_tuple: Literal[False] = False) -> Tensor: ...
    @overload
    def nonzero(self, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
    @_method
    def nonzero(self, as_tuple: Flag = False) -> Any: ...
    @_method
    def to_sparse(self) -> Tensor: ...
    @_method
    def to_sparse_csr(self) -> Tensor: ...

    # Operators. The indices of an index function are `Value`s, and read one entry.

    @overload
    def __getitem__(self, key: Value | tuple[Value, *tuple[Value, ...]]) -> Tensor: ...
    @overload
    def __getitem__(self, key: object) -> L: ...
    @_method
    def __getitem__(self, key: Any) -> Any: ...

    __add__, __radd__ = _operators(_binary, "add")
    __sub__, __rsub__ = _operators(_binary, "sub")
    __mul__, __rmul__ = _operators(_binary, "mul")
    __truediv__, __rtruediv__ = _operators(_binary, "truediv")
    __floordiv__, __rfloordiv__ = _operators(_binary, "floordiv")
    __mod__, __rmod__ = _operators(_binary, "mod")
    __pow__, __rpow__ = _operators(_binary, "pow")
    __and__, __rand__ = _operators(_binary, "and")
    __or__, __ror__ = _operators(_binary, "or")
    __xor__, __rxor__ = _operators(_binary, "xor")
    __lshift__, __rlshift__ = _operators(_binary, "lshift")
    __rshift__, __rrshift__ = _operators(_binary, "rshift")
    __matmul__, __rmatmul__ = _operators(_product, "matmul")
    __eq__, __ne__ = _methods(_binary, "__eq__ __ne__")  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = _methods(_binary, "__lt__ __le__ __gt__ __ge__")
    __neg__, __pos__, __abs__, __invert__ = _methods(_unary, "__neg__ __pos__ __abs__ __invert__")
    __hash__ = object.__hash__

    # Pointwise methods. The installed torch says which there are, so they are looked up on use.

    if TYPE_CHECKING:
        abs = absolute = acos = acosh = angle = arccos = arccosh = arcsin = arcsinh = arctan = arctanh = asin = _unary
        asinh = atan = atanh = bitwise_not = ceil = conj_physical = cos = cosh = deg2rad = digamma = erf = erfc = _unary
        erfinv = exp = exp2 = expm1 = fix = floor = frac = i0 = isfinite = isinf = isnan = isneginf = isposinf = _unary
        lgamma = log = log10 = log1p = log2 = logical_not = neg = negative = positive = rad2deg = reciprocal = _unary
        relu = rsqrt = sgn = sigmoid = sign = signbit = sin = sinc = sinh = sqrt = square = tan = tanh = trunc = _unary
        arctan2 = atan2 = bitwise_and = bitwise_left_shift = bitwise_or = bitwise_right_shift = bitwise_xor = _binary
        copysign = eq = floor_divide = fmax = fmin = fmod = gcd = ge = greater = greater_equal = gt = hypot = _binary
        igamma = igammac = lcm = ldexp = le = less = less_equal = logaddexp = logaddexp2 = logical_and = _binary
        logical_or = logical_xor = lt = maximum = minimum = mul = multiply = ne = nextafter = not_equal = _binary
        remainder = true_divide = xlogy = _binary
        add = sub = subtract = _weighted
        div = divide = _division
        clamp = clip = _clamping
        addcdiv = addcmul = clamp_max = clamp_min = float_power = hardshrink = heaviside = lerp = logit = _pointwise
        masked_fill = mvlgamma = nan_to_num = polygamma = pow = round = where = _pointwise
        real: L
        imag: L

        def frexp(self) -> tuple[L, L]: ...
    else:

        def __getattr__(self, name: str) -> Any:
            function = None if name.startswith("_") or name.endswith("_") else getattr(Tensor, name, None)
            if function is not None and not callable(function) and is_pointwise(name):
                return dispatch(Attribute(name), (self,), {})
            if callable(function) and is_pointwise(meaning_of(function).name):
                return partial(_pointwise_method(name), self)
            if hasattr(type(self), name):  # a property failed, and its own error is the one to see
                return object.__getattribute__(self, name)
            hint = ". For the rest of torch, call .evaluate() first" if function is not None else ""
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}.")
