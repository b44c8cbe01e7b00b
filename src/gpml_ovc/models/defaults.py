"""Default modules, and scaling them and any transforms to the data.

The hyperpriors are BoTorch's (Hvarfner et al., 2024), moved from the unit cube and unit variance
to wherever the data lie. A change of units then leaves the predictions unchanged.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from botorch.models.kernels import CategoricalKernel
from botorch.models.transforms.outcome import Standardize
from gpytorch import Module
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    LaplaceLikelihood,
    Likelihood,
    StudentTLikelihood,
)
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from ..likelihoods import PairwiseLikelihood
from ..ovc.arrays import is_finite
from ..ovc.cloning import submodules
from ..ovc.linalg import spread_of
from ..ovc.observer import Observer
from ..ovc.pivoting import even_sample
from ..ovc.rows import Rows
from .module_prior import FixedTransform, Modules, split_outcome_transform

LEAST_NOISE = 1e-6
"""The least noise variance that the default likelihood learns, relative to that of the targets."""


class DataScaledPrior(NormalPrior):
    """A normal prior on the logarithm of a hyperparameter, whose mode follows the data's scale.

    Args:
        attribute: The hyperparameter's name on its module.
        mode: Its most likely value on data of unit scale.
        spread: The standard deviation of its logarithm.
        shape: The hyperparameter's shape.
    """

    def __init__(self, attribute: str, mode: float, spread: float, shape: torch.Size) -> None:
        super().__init__(torch.full(shape, math.log(mode)), spread)
        self.attribute, self.unit_mode = attribute, mode
        self._transform = torch.log


def _with_prior(module: Module, attribute: str, mode: float, spread: float) -> Module:
    prior = DataScaledPrior(attribute, mode, spread, getattr(module, attribute).shape)
    module.register_prior(f"{attribute}_prior", prior, Getter(attribute))
    setattr(module, attribute, torch.tensor(mode))
    return module


def add_log_normal_prior(module: Module, attribute: str, mode: Tensor, spread: float) -> None:
    """Give a positive hyperparameter a prior that is normal in its logarithm."""
    prior = NormalPrior(mode.log(), spread, transform=torch.log)
    module.register_prior(f"{attribute}_prior", prior, Getter(attribute))


class Getter:
    """A closure for `register_prior` that can be pickled and inspected."""

    def __init__(self, attribute: str) -> None:
        self.get = attrgetter(attribute)

    def __call__(self, module: nn.Module) -> Tensor:
        return self.get(module)

    def __deepcopy__(self, _: object) -> "Getter":
        return self


def set_hyperparameter(module: Module, attribute: str, value: Tensor) -> None:
    """`setattr`, whose slow check of the bounds any finite raw value would pass."""
    raw = getattr(module, f"raw_{attribute}_constraint").inverse_transform(value)
    if is_finite(raw):
        getattr(module, f"raw_{attribute}").data.copy_(raw)
    else:  # it may be out of bounds
        setattr(module, attribute, value)


class AdaptiveMatern(MaternKernel):
    """A Matérn kernel whose smoothness `fit` chooses. It is a buffer, so that it is saved."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register_buffer("smoothness", torch.tensor(2.5))

    @property
    def nu(self) -> float:
        return self.smoothness.item()

    @nu.setter
    def nu(self, value: float) -> None:
        if hasattr(self, "smoothness"):
            self.smoothness.fill_(value)


def default_kernel(width: int, cat_dims: Sequence[int] = ()) -> Kernel:
    """A scaled Matérn kernel with a length-scale per input, times one on any categories."""
    ordered = [i for i in range(width) if i not in cat_dims]
    parts = []
    if ordered:
        columns = ordered if cat_dims else None
        matern = AdaptiveMatern(ard_num_dims=len(ordered), active_dims=columns)
        mode = math.exp(math.sqrt(2) - 3) * math.sqrt(len(ordered))
        parts.append(_with_prior(matern, "lengthscale", mode, math.sqrt(3)))
    if cat_dims:
        categorical = CategoricalKernel(ard_num_dims=len(cat_dims), active_dims=list(cat_dims))
        parts.append(_with_prior(categorical, "lengthscale", 1.0, math.sqrt(3)))
    product = parts[0] if len(parts) == 1 else parts[0] * parts[1]
    return _with_prior(ScaleKernel(product), "outputscale", 1.0, 1.0)


def default_likelihood(known_noise: Tensor | None = None) -> Likelihood:
    """Gaussian noise that is known, or else learnt and expected to be small beside the signal."""
    if known_noise is not None:
        return FixedNoiseGaussianLikelihood(torch.ones_like(known_noise))
    likelihood = GaussianLikelihood(noise_constraint=GreaterThan(LEAST_NOISE))
    _with_prior(likelihood.noise_covar, "noise", math.exp(-5), 1.0)
    return likelihood


def input_ranges(features: Tensor, kernel: Kernel) -> Tensor:
    """The range of each column that a kernel reads, judged so that outliers count for little."""
    ranges = math.sqrt(12) * spread_of(features)
    return ranges if kernel.active_dims is None else ranges[kernel.active_dims]


def train_transform(transform: nn.Module, data: Tensor) -> Any:
    """Let a transform learn its statistics from the data, and freeze them. Returns its output."""
    output = transform.train()(data)
    transform.eval()
    return output


def _train_standardize(transform: Standardize, y: Tensor) -> Tensor:
    """`train_transform` on n observed targets, without the cost of allowing for NaN and batches."""
    is_plain = transform.means.shape == (1, 1) and transform._outputs is None
    if not is_plain or len(y) < 2:
        return train_transform(transform, y.unsqueeze(-1))[0].squeeze(-1)
    deviation, level = torch.std_mean(y)
    deviation = deviation.where(deviation >= transform._min_stdv, 1.0)
    transform.means.copy_(level)
    transform.stdvs.copy_(deviation)
    transform._stdvs_sq.copy_(deviation.square())
    transform._is_trained.fill_(True)
    return (y - level) / deviation


def has_units(likelihood: Likelihood) -> bool:
    """Whether targets are measurements, which may be standardised, rather than labels or counts."""
    kinds = (
        GaussianLikelihood | FixedNoiseGaussianLikelihood | StudentTLikelihood | LaplaceLikelihood
    )
    return isinstance(likelihood, kinds)


def _level_scores(observer: Observer, labels: Tensor, levels: Tensor) -> Tensor:
    """The log likelihood of each constant f."""
    try:
        return observer.log_prob(levels.unsqueeze(-1).expand(-1, len(labels)), labels).sum(-1)
    except ValueError:  # some lie beyond what the likelihood accepts
        if len(levels) == 1:
            return torch.full_like(levels, -math.inf)
        return torch.cat([_level_scores(observer, labels, half) for half in levels.chunk(2)])


def latent_level_and_variance(observer: Observer, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The constant f that suits the labels best, and how much f seems to vary about it."""
    labels = labels[~labels[:, 0].isnan()]
    labels = labels[even_sample(len(labels), 512, labels.device)]
    centre, width = labels.new_zeros(()), 20.0
    for steps in (40, 10, 10, 10, 10):  # a grid over asinh(f), from ±1e8 down to a part in 1e5
        width /= steps
        grid = centre + width * torch.arange(-steps, steps + 1, device=labels.device).to(labels)
        scores = _level_scores(observer, labels, grid.sinh())
        # The penalty keeps the level finite when all labels are alike.
        centre = grid[(scores.nan_to_num(-math.inf) - grid.square()).argmax()]
    with torch.enable_grad():
        f = centre.sinh().expand(len(labels)).clone().requires_grad_()
        (slope,) = torch.autograd.grad(observer.log_prob(f, labels).sum(), f)
    # One Newton step from the level scatters by the variance of f plus that of the noise.
    noise = observer.fantasy_noise(f.detach(), torch.zeros_like(f), labels[:, 1:])
    excess = (slope.square().sum() - noise.reciprocal().sum()) / noise.pow(-2).sum()
    return centre.sinh(), excess.nan_to_num(1.0).clamp(1, 1 + centre.sinh().square().item())


def _data_scaled_priors(modules: Modules) -> list[tuple[str, Module, DataScaledPrior]]:
    """Each with its owner, and the name of the model's module that holds that."""
    return [
        (name, owner, prior)
        for name, module in modules.named_children()
        for owner in submodules(module)
        if isinstance(owner, Module) and not isinstance(owner, CategoricalKernel)
        for prior, *_ in owner._priors.values()
        if isinstance(prior, DataScaledPrior)
    ]


def calibrate(modules: Modules, rows: Rows, width: int, restart: Sequence[str] = ()) -> None:
    """Fit the transforms and the default hyperpriors to the scale of the data.

    Args:
        modules: A float64 copy of a model's modules.
        rows: The data, after any warping outcome transform.
        width: The number of input columns.
        restart: Modules whose default hyperparameters go to the modes of their priors.
    """
    x, y = rows.unpaired(width).x, rows.y if rows.labels is None else rows.labels[:, 0]
    y = y if is_finite(y) else y[~y.isnan()]
    transform = getattr(modules, "input_transform", None)
    if transform is not None and not isinstance(transform, FixedTransform):
        train_transform(transform, x)
    _, standardize = split_outcome_transform(modules)
    if standardize is not None:
        y = _train_standardize(standardize, y)
    priors = _data_scaled_priors(modules)
    if not (priors or "mean_module" in restart):
        return
    if standardize is None:
        level, variance = y.mean(), spread_of(y).square()
    else:  # it leaves a deviation that is tiny as it is
        variance, level = torch.var_mean(y, correction=int(len(y) > 1))
        variance = variance.where(variance > 0, 1.0)
    if isinstance(modules.likelihood, PairwiseLikelihood):
        level, variance = torch.zeros_like(level), torch.ones_like(variance)
    elif rows.labels is not None and standardize is None and not has_units(modules.likelihood):
        level, variance = latent_level_and_variance(Observer(modules.likelihood), rows.labels)

    for name, module, prior in priors:
        unit = variance
        if prior.attribute == "lengthscale":
            features = x if transform is None else transform.preprocess_transform(x)
            unit = input_ranges(features, module)
        prior.loc.copy_((prior.unit_mode * unit).log())
        if prior.attribute == "outputscale" and isinstance(modules.likelihood, PairwiseLikelihood):
            prior.scale.fill_(3.0)  # a count of wins says nothing of how decisive they were
        value = prior.loc.exp() if name in restart else getattr(module, prior.attribute)
        if prior.attribute == "noise":
            module.raw_noise_constraint.lower_bound.copy_(LEAST_NOISE * unit)
            value = value.clamp_min(1.001 * LEAST_NOISE * unit)
        if getattr(module, f"raw_{prior.attribute}").requires_grad:
            set_hyperparameter(module, prior.attribute, value)
    if "mean_module" in restart:
        modules.mean_module.constant = level
