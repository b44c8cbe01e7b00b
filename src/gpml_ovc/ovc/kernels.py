"""GPyTorch kernels as plain functions of float64 tensors.

RBF, Matérn, linear and categorical kernels, with their scalings, sums and products, are evaluated
directly, from hyperparameters that are read once. That is several times faster than the modules,
and gives Matérn-½ the exact distances that it needs near zero. Any other kernel runs its `forward`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Protocol, cast

import torch
from gpytorch import kernels
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from .linalg import full_precision, inner
from .stationary import Stationary


class KernelFunction(Protocol):
    """A covariance function on float64 rows, whose batches broadcast."""

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """The `... x n_a x n_b` covariances."""

    def diagonal(self, a: Tensor) -> Tensor:
        """The `... x n` variances."""


def as_function(
    kernel: kernels.Kernel, dtype: torch.dtype, scale: Tensor, select: bool = True
) -> KernelFunction:
    """The function `scale * kernel`, differentiable in the hyperparameters if gradients are on.

    Args:
        kernel: Any GPyTorch kernel.
        dtype: The dtype of its parameters.
        scale: A float64 scalar.
        select: Whether its `active_dims` are still to be applied.
    """
    if select and _overrides(kernel, "__call__"):
        return _Module(partial(_call, kernel), dtype, scale, kernel.batch_shape)
    columns = kernel.active_dims if select else None
    # By its methods, since a subclass that overrides one may compute anything.
    is_own = kernel._batch_shape or _overrides(kernel, "__call__", "covar_dist")
    kind = None if is_own else getattr(kernel.forward, "__func__", None)
    function: KernelFunction
    if kind is kernels.ScaleKernel.forward:
        function = as_function(kernel.base_kernel, dtype, scale * kernel.outputscale, select=False)
    elif kind is kernels.AdditiveKernel.forward:
        function = _Combined(operator.add, [as_function(k, dtype, scale) for k in kernel.kernels])
    elif kind is kernels.ProductKernel.forward:
        scales = [scale] + [torch.ones_like(scale)] * (len(kernel.kernels) - 1)
        parts = [as_function(k, dtype, s) for k, s in zip(kernel.kernels, scales, strict=True)]
        function = _Combined(operator.mul, parts)
    elif kind in (kernels.RBFKernel.forward, kernels.MaternKernel.forward):
        nu = getattr(kernel, "nu", math.inf)
        stretch = math.sqrt(0.5 if nu == math.inf else 2 * nu)
        function = Stationary(nu, stretch / kernel.lengthscale[0].to(torch.float64), scale)
    elif kind is kernels.LinearKernel.forward:
        function = _Linear(scale * kernel.variance[0].to(torch.float64))
    elif getattr(kind, "__module__", None) == "botorch.models.kernels.categorical":  # not imported
        function = _Categorical(kernel.lengthscale[0].to(torch.float64), scale)
    else:
        function = _Module(kernel.forward, dtype, scale, kernel.batch_shape)
    return function if columns is None else _OnColumns(function, columns)


def _call(kernel: kernels.Kernel, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
    """A kernel as a model calls it. Some overrides of `__call__` fail under `diag=True`."""
    if not diag:
        return kernel(a, b)
    return torch.cat([kernel(part).diagonal(dim1=-2, dim2=-1) for part in a.split(256, -2)], -1)


def _overrides(kernel: kernels.Kernel, *names: str) -> bool:
    own, stock = type(kernel), kernels.Kernel
    return any(n in vars(kernel) or getattr(own, n) is not getattr(stock, n) for n in names)


@dataclass(frozen=True)
class _Linear:
    variance: Tensor  # one, or one per column

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return inner(a * self.variance, b)

    def diagonal(self, a: Tensor) -> Tensor:
        return (a.square() * self.variance).sum(-1)


@dataclass(frozen=True)
class _Categorical:
    """s² exp(-mean_i [a_i ≠ b_i] / l_i). BoTorch's makes an `n x n x d` tensor for a diagonal."""

    lengthscale: Tensor  # one, or one per column
    variance: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        width = a.shape[-1]
        factors = (-1 / (width * self.lengthscale)).exp().expand(width)
        columns = zip(a.unsqueeze(-2).unbind(-1), b.unsqueeze(-3).unbind(-1), factors, strict=True)
        return reduce(torch.mul, (f.where(u != v, 1.0) for u, v, f in columns), self.variance)

    def diagonal(self, a: Tensor) -> Tensor:
        return self.variance.expand(a.shape[:-1])


@dataclass(frozen=True)
class _Combined:
    combine: Callable[[Tensor, Tensor], Tensor]
    parts: list[KernelFunction]

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return reduce(self.combine, (part(a, b) for part in self.parts))

    def diagonal(self, a: Tensor) -> Tensor:
        return reduce(self.combine, (part.diagonal(a) for part in self.parts))


@dataclass(frozen=True)
class _OnColumns:
    function: KernelFunction
    columns: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.function(a.index_select(-1, self.columns), b.index_select(-1, self.columns))

    def diagonal(self, a: Tensor) -> Tensor:
        return self.function.diagonal(a.index_select(-1, self.columns))


@dataclass(frozen=True)
class _Module:
    call: Callable[..., Tensor | LinearOperator]
    dtype: torch.dtype
    scale: Tensor
    batch_shape: torch.Size

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if b.dim() == 2 and a.dim() > 2 and not self.batch_shape:
            return self(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
        if a.dim() == 2 and b.dim() > 2 and not self.batch_shape:
            return self(b, a).mT
        a, b = expand_batches(a.to(self.dtype), b.to(self.dtype))
        with full_precision():
            return to_dense(self.call(a, b)).to(torch.float64) * self.scale

    def diagonal(self, a: Tensor) -> Tensor:
        a = a.to(self.dtype)
        if self.batch_shape:
            a = a.expand(*torch.broadcast_shapes(a.shape[:-2], self.batch_shape), -1, -1)
        with full_precision():
            variance = to_dense(self.call(a, a, diag=True))
        if variance.dim() == a.dim():  # not every kernel honours `diag`
            variance = variance.diagonal(dim1=-2, dim2=-1)
        return variance.to(torch.float64) * self.scale


@dataclass(frozen=True)
class Differences:
    """A kernel on points x, and on pairs [a, b] of twice the width that stand for (a - b) / √2."""

    function: KernelFunction
    width: int

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-1] > self.width:
            return (self(a[..., : self.width], b) - self(a[..., self.width :], b)) / math.sqrt(2)
        if b.shape[-1] > self.width:
            return (self(a, b[..., : self.width]) - self(a, b[..., self.width :])) / math.sqrt(2)
        return self.function(a, b)

    def diagonal(self, a: Tensor) -> Tensor:
        if a.shape[-1] == self.width:
            return self.function.diagonal(a)
        pairs = a.unflatten(-1, (2, self.width))
        block = self.function(pairs, pairs)
        total = (block[..., 0, 0] + block[..., 1, 1]) / 2
        return (total - block[..., 0, 1]).clamp_min(0)


def expand_batches(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Views of two sets of rows with the same batch shape."""
    if a.shape[:-2] == b.shape[:-2]:
        return a, b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)


def is_smooth_stationary(function: KernelFunction) -> bool:
    """Whether the kernel is known to be defined, and differentiable, between the data points."""
    return all(isinstance(part, Stationary) for part in _parts(function))


def is_sure_to_factor(function: KernelFunction, *points: Tensor) -> bool:
    """Whether the kernel is known to be valid, and the points too close for rounding to matter."""
    if not is_smooth_stationary(function):
        return False
    stretches = [cast(Stationary, part).stretch for part in _parts(function)]
    least, most = torch.cat([x.flatten() for x in points]).aminmax()
    return bool((most - least) * torch.cat(stretches).max() < 1e4)


def _parts(function: KernelFunction) -> list[KernelFunction]:
    if isinstance(function, _Combined):
        return [part for each in function.parts for part in _parts(each)]
    if isinstance(function, _OnColumns | Differences):
        return _parts(function.function)
    return [function]
