"""Turning the constructor's arguments into modules."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform, Standardize
from botorch.utils.transforms import normalize_indices
from botorch.utils.types import DEFAULT
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood, _OneDimensionalLikelihood
from gpytorch.means import ConstantMean, Mean
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike, as_inputs
from ..ovc.observer import Observer
from ..ovc.snapshot import detached
from . import defaults
from .module_prior import Modules

TOLERANCE = 0.01
"""The `Policy.tolerance` of an automatic size."""


def build_modules(
    x: Tensor,
    has_noise: bool,
    likelihood: Likelihood | None,
    covar_module: Kernel | None,
    mean_module: Mean | None,
    outcome_transform: OutcomeTransform | None,
    input_transform: InputTransform | None,
    cat_dims: Sequence[int] | None,
) -> dict[str, nn.Module]:
    """The user's modules, moved to the dtype and device of `x`, and defaults for the rest.

    The defaults may be shared between calls: copy them before use.
    """
    for module in (likelihood, covar_module, mean_module, outcome_transform, input_transform):
        if isinstance(module, nn.Module):
            module.to(x)

    def default(make: Callable[..., Any], *arguments: Hashable) -> Any:
        return _template(make, arguments, x.device, torch.get_default_dtype())

    if likelihood is None:
        make = defaults.default_likelihood
        likelihood = make(x[:, 0]).to(x) if has_noise else default(make)
    if not (defaults.has_units(likelihood) or isinstance(likelihood, _OneDimensionalLikelihood)):
        raise TypeError(
            "Expected a Gaussian likelihood or a subclass of gpytorch's _OneDimensionalLikelihood, "
            f"but got {type(likelihood).__name__}. For several outputs, pass a list of likelihoods."
        )
    if outcome_transform is DEFAULT:
        outcome_transform = default(Standardize, 1) if defaults.has_units(likelihood) else None
    elif outcome_transform is not None and not defaults.has_units(likelihood):
        _refuse_on_labels(outcome_transform, likelihood, x)

    features = x[:1] if len(x) else x.new_ones(1, x.shape[-1])
    if input_transform is not None:
        features = Modules({"copy": input_transform}).to(x).copy.preprocess_transform(features)
    if covar_module is None:
        width = features.shape[-1]
        columns = tuple(normalize_indices(list(cat_dims or []), width))
        covar_module = default(defaults.default_kernel, width, columns)
    elif covar_module.batch_shape:
        raise ValueError(
            f"Expected a kernel for one output, but its batch shape is "
            f"{tuple(covar_module.batch_shape)}."
        )
    else:  # some kernels, such as RFFKernel, build on first use
        covar_module(features).to_dense()
    modules = {
        "input_transform": input_transform,
        "outcome_transform": outcome_transform,
        "mean_module": default(ConstantMean) if mean_module is None else mean_module,
        "covar_module": covar_module,
        "likelihood": likelihood,
    }
    return {name: module for name, module in modules.items() if module is not None}


@lru_cache(maxsize=64)
@detached
def _template(
    make: Callable[..., nn.Module], arguments: tuple[Hashable, ...], device: torch.device, _: object
) -> nn.Module:
    """A default module, built once per default dtype: a copy takes a third of the time."""
    return make(*arguments).to(device, torch.float64).eval()


def _refuse_on_labels(transform: OutcomeTransform, likelihood: Likelihood, x: Tensor) -> None:
    observer = Observer(likelihood)
    support = observer.given(x.new_zeros(1), x.new_ones(1, len(observer.arguments))).support
    if getattr(support, "is_discrete", False) or hasattr(support, "lower_bound"):
        raise ValueError(
            f"Expected no outcome transform, as the targets of a {type(likelihood).__name__} are "
            f"labels, counts or shares, but got {type(transform).__name__}. Leave it out."
        )


def column_numbers(columns: Sequence[int | str], names: tuple[str, ...]) -> tuple[int, ...]:
    """Columns that were given by number or by name, all as numbers."""
    if unknown := [c for c in columns if isinstance(c, str) and c not in names]:
        raise ValueError(
            f"Expected cat_dims to be column numbers or among the names {list(names)} of train_X, "
            f"but got {unknown}."
        )
    return tuple(names.index(c) if isinstance(c, str) else c for c in columns)


def as_locations(values: ArrayLike, like: Tensor) -> Tensor:
    """Checked `M x d` inducing points."""
    locations = as_inputs(values, "inducing_points", like.shape[-1], like.device).detach()
    if locations.dim() != 2 or not len(locations) or isinstance(values, float):
        raise ValueError(
            f"Expected inducing_points to be a count or M x {like.shape[-1]} locations, but got "
            f"{values if isinstance(values, float) else tuple(locations.shape)}."
        )
    return locations


def size_and_start(
    inducing_points: Any, cap: int, move: bool, like: Tensor
) -> tuple[int, float | None, Tensor]:
    """The budget, the tolerance if the size is automatic, and the starting locations."""
    nowhere = like.double()
    if inducing_points is None:  # points that cannot move must be placed once and for all
        return (cap, TOLERANCE, nowhere) if move else (min(cap, 256), None, nowhere)
    if isinstance(inducing_points, Integral):
        return int(inducing_points), None, nowhere
    locations = as_locations(inducing_points, like)
    return len(locations), None, locations
