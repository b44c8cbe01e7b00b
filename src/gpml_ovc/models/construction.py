"""Turning the constructor's arguments into modules."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform, Standardize
from botorch.utils.transforms import normalize_indices
from botorch.utils.types import DEFAULT
from gpytorch import kernels
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood, _OneDimensionalLikelihood
from gpytorch.means import ConstantMean, Mean
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike, as_inputs
from ..ovc.cloning import move, submodules
from ..ovc.observer import Observer
from ..ovc.snapshot import detached
from . import defaults
from .module_prior import Modules

TOLERANCE = 0.01
"""The `Policy.tolerance` of an automatic size."""

_COMBINATIONS = (kernels.ScaleKernel, kernels.AdditiveKernel, kernels.ProductKernel)


@dataclass(frozen=True)
class Private:
    """A module, on the data's device, that was made for one model and that nobody else holds.

    The constructor takes it without trying or copying it.
    """

    module: nn.Module


class Arguments(NamedTuple):
    """The constructor's modules, in the order in which a model holds them."""

    input_transform: InputTransform | Private | None
    outcome_transform: OutcomeTransform | None
    mean_module: Mean | Private | None
    covar_module: Kernel | Private | None
    likelihood: Likelihood | Private | None

    def held_by_user(self) -> dict[str, nn.Module]:
        return {name: m for name, m in self._asdict().items() if isinstance(m, nn.Module)}

    def left_out(self) -> tuple[str, ...]:
        """The names of those that get a default, which is scaled to the data."""
        modules = self._asdict().items()
        return tuple(name for name, m in modules if m is None and not name.endswith("transform"))


def build_modules(
    given: Arguments, x: Tensor, has_noise: bool, cat_dims: Sequence[int] | None
) -> Modules:
    """A working copy of the given modules, with defaults for the rest.

    The user's own are moved to the dtype and device of `x`, and left in eval mode.
    """
    held = given.held_by_user().values()
    for module in held:
        move(module, x)
    input_transform, outcome_transform, mean_module, covar_module, likelihood = (
        module.module if isinstance(module, Private) else module for module in given
    )

    def default(make: Callable[..., Any], *arguments: Hashable) -> Any:
        return template(make, arguments, x.device)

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

    if covar_module is None:
        width = _first_features(x, input_transform).shape[-1]
        columns = tuple(normalize_indices(list(cat_dims or []), width))
        covar_module = default(defaults.default_kernel, width, columns)
    elif not isinstance(given.covar_module, Private):
        _try_kernel(covar_module, _first_features(x, input_transform))
    if mean_module is None:
        mean_module = default(ConstantMean)
    for module in held:
        module.eval()
    modules = Arguments(input_transform, outcome_transform, mean_module, covar_module, likelihood)
    return Modules(
        {name: module for name, module in modules._asdict().items() if module is not None},
        [module.module for module in given if isinstance(module, Private)],
    )


def _first_features(x: Tensor, transform: InputTransform | None) -> Tensor:
    """One row as the kernel will see it."""
    row = x[:1] if len(x) else x.new_ones(1, x.shape[-1])
    if transform is None:
        return row
    return Modules({"copy": transform}).to(x).copy.preprocess_transform(row)


def _try_kernel(kernel: Kernel, features: Tensor) -> None:
    """Let a kernel refuse the features. Some, such as `RFFKernel`, also build on first use."""
    if kernel.batch_shape:
        raise ValueError(
            f"Expected a kernel for one output, but its batch shape is {tuple(kernel.batch_shape)}."
        )
    parts = (part for part in submodules(kernel) if isinstance(part, Kernel))
    if not all(_is_sure_to_work(part, features.shape[-1]) for part in parts):
        kernel(features).to_dense()


def _is_sure_to_work(kernel: Kernel, width: int) -> bool:
    is_stock = type(kernel) in (*_COMBINATIONS, kernels.RBFKernel, kernels.MaternKernel)
    return is_stock and kernel.active_dims is None and kernel.ard_num_dims in (None, width)


def template(
    make: Callable[..., nn.Module], arguments: tuple[Hashable, ...], device: torch.device
) -> Any:
    """`make(*arguments)` in float64, built once: copy it before use, in a fraction of the time."""
    return _template(make, arguments, device, torch.get_default_dtype())


@lru_cache(maxsize=64)
@detached
def _template(
    make: Callable[..., nn.Module], arguments: tuple[Hashable, ...], device: torch.device, _: object
) -> nn.Module:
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
