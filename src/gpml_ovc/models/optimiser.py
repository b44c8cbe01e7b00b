"""L-BFGS-B over a module's hyperparameters, in coordinates that do not depend on units."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gpytorch import Module
from gpytorch.constraints import Interval
from linear_operator.utils.errors import NotPSDError
from scipy.optimize import Bounds, minimize
from torch import Tensor

from ..ovc.linalg import serial_blas
from ..ovc.search import SiteError


@dataclass(frozen=True)
class Coordinate:
    """A tensor to optimise, as a function of unit-scale coordinates within bounds."""

    tensor: Tensor
    start: Tensor
    decode: Callable[[Tensor], Tensor]
    lower: Tensor | float = -math.inf
    upper: Tensor | float = math.inf
    is_logarithm: bool = False

    @classmethod
    def linear(
        cls,
        tensor: Tensor,
        unit: Tensor | float = 1.0,
        lower: Tensor | float = -math.inf,
        upper: Tensor | float = math.inf,
    ) -> "Coordinate":
        origin = tensor.detach().clone()
        bounds = ((lower - origin) / unit, (upper - origin) / unit)
        return cls(tensor, torch.zeros_like(origin), lambda step: origin + unit * step, *bounds)

    @classmethod
    def constrained(cls, tensor: Tensor, constraint: Interval) -> "Coordinate":
        lower, upper = constraint.lower_bound, constraint.upper_bound
        if (lower >= 0).all() and upper.isinf().all():  # a scale: search its logarithm
            start = constraint.transform(tensor.detach()).clamp_min(1e-100).log()
            least = torch.maximum(lower.log() + 1e-6, start - 30)
            raw = constraint.inverse_transform
            return cls(tensor, start, lambda t: raw(t.exp()), least, start + 30, is_logarithm=True)
        return cls.linear(tensor) if constraint.enforced else cls.linear(tensor, 1.0, lower, upper)


def hyperparameter_coordinates(modules: Module, mean_unit: Tensor) -> list[Coordinate]:
    """Coordinates for each parameter that requires a gradient."""
    coordinates = []
    for name, parameter, constraint in modules.named_parameters_and_constraints():
        if not parameter.requires_grad:
            continue
        if constraint is not None:
            coordinates.append(Coordinate.constrained(parameter, constraint))
        else:
            is_level = name == "mean_module.raw_constant"
            coordinates.append(Coordinate.linear(parameter, mean_unit if is_level else 1.0))
    return coordinates


def evaluate(loss: Callable[[], Tensor]) -> Tensor | None:
    """The loss, or None at hyperparameters so extreme that it cannot be computed."""
    try:
        value = loss()
    except (NotPSDError, SiteError, ValueError):
        return None
    return value if value.isfinite() else None


def minimise(
    loss: Callable[[], Tensor],
    coordinates: Sequence[Coordinate],
    max_steps: int,
    tolerance: float,
    report: Callable[[float], None],
    reach: float = math.inf,
) -> None:
    """Leave the tensors at the best values found.

    Args:
        loss: Reads the tensors.
        coordinates: What to vary.
        max_steps: The most iterations.
        tolerance: Stop when ten iterations gain less than this. SciPy's own test is relative to
            the loss, whose level depends on the units of the targets.
        report: Called with the loss after each iteration.
        reach: A trial that moves a logarithm further than this from its best is not evaluated.
    """
    if not coordinates or max_steps < 1:
        return
    tensors = [c.tensor for c in coordinates]

    def flatten(field: str) -> np.ndarray:
        parts = (torch.zeros_like(c.start) + getattr(c, field) for c in coordinates)
        return torch.cat([part.ravel() for part in parts]).numpy(force=True)

    def assign(point: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        flat = tensors[0].new_tensor(point).requires_grad_()
        pieces = flat.split([t.numel() for t in tensors])
        values = [
            c.decode(p.view(c.tensor.shape)) for c, p in zip(coordinates, pieces, strict=True)
        ]
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value.detach())
        return flat, values

    bounds, is_logarithm = Bounds(flatten("lower"), flatten("upper")), flatten("is_logarithm")
    best_value, best_point = math.inf, flatten("start").clip(bounds.lb, bounds.ub)
    history: list[float] = []  # the loss at the start, and after each iteration

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best_value, best_point
        flat, values = assign(point)
        is_wild = (is_logarithm * abs(point - best_point) > reach).any()
        value = None if is_wild else evaluate(loss)
        if value is not None and value.requires_grad:
            inner = torch.autograd.grad(value, tensors, allow_unused=True, materialize_grads=True)
            (gradient,) = torch.autograd.grad(values, flat, inner)
            if gradient.isfinite().all():
                if value.item() < best_value:
                    best_value, best_point = value.item(), point.copy()
                if not history:
                    history.append(best_value)
                return value.item(), gradient.numpy(force=True)
        # A finite penalty makes the line search back off, where infinity would end it. It
        # must exceed the loss where that search began, or it would pass for an optimum.
        return (history[-1] if history else 1e100) + 1.0, np.zeros_like(point)

    def after_step(_: np.ndarray) -> None:
        history.append(best_value)
        report(best_value)
        if len(history) > 11 and history[-11] - best_value < tolerance:
            raise StopIteration

    options = {"maxiter": max_steps, "maxfun": 3 * max_steps + 20, "ftol": 0.0, "gtol": tolerance}
    with torch.enable_grad(), serial_blas():
        minimize(
            value_and_gradient,
            best_point,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            callback=after_step,
            options=options,
        )
    assign(best_point)
