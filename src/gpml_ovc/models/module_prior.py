"""The prior that a BoTorch-style model's modules define, in the units of its targets."""

from collections.abc import Mapping
from copy import deepcopy

import gpytorch
import torch
from botorch.models.transforms.outcome import ChainedOutcomeTransform, OutcomeTransform, Standardize
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.operators import KernelLinearOperator, LinearOperator
from torch import Tensor, nn

from ..ovc.kernels import as_function
from ..ovc.prior import Points, Prior
from ..ovc.rows import Rows


class Modules(gpytorch.Module):
    """A private float64 copy of a model's mean, kernel, likelihood and transforms."""

    def __init__(self, modules: Mapping[str, nn.Module | None]) -> None:
        super().__init__()
        for name, module in deepcopy(dict(modules)).items():
            self.add_module(name, module)
        self.double().eval()


def split_outcome_transform(
    modules: nn.Module,
) -> tuple[list[OutcomeTransform], Standardize | None]:
    """The outcome transform as steps that warp the targets, and a final `Standardize` if any.

    Standardising the targets equals scaling the prior. We do the latter, so the state stays in
    the user's units and a new scale is just a new prior.
    """
    transform = getattr(modules, "outcome_transform", None)
    steps = [] if transform is None else [transform]
    if isinstance(transform, ChainedOutcomeTransform):
        steps = list(transform.values())
    if steps and type(steps[-1]) is Standardize:
        return steps[:-1], steps[-1]
    return steps, None


class ModulePrior(Prior):
    """Hyperparameters are read once: build another after they change.

    Attributes:
        warps: The outcome transforms other than a final `Standardize`.
        offset: That `Standardize`'s mean.
        scale: Its standard deviation.
        learnt_noise: The noise of a row that came without one, or NaN if the likelihood has none.
    """

    def __init__(self, modules: Modules, like: Tensor, nugget: float = 0.0) -> None:
        self.modules, self.unscaled_nugget = modules, nugget
        self.input_transform = getattr(modules, "input_transform", None)
        self.warps, standardize = split_outcome_transform(modules)
        one = like.new_ones((), dtype=torch.float64)
        self.offset = 0 * one if standardize is None else standardize.means.squeeze()
        self.scale = one if standardize is None else standardize.stdvs.squeeze()
        self.noise_unit = self.scale.square()
        self.nugget = nugget * self.noise_unit if nugget else 0.0
        self.kernel = as_function(modules.covar_module, torch.float64, self.noise_unit)

        mean = modules.mean_module
        self._constant = None
        if type(mean) is gpytorch.means.ConstantMean:
            self._constant = self.offset + self.scale * mean.constant

        likelihood = modules.likelihood
        self.needs_noise = isinstance(likelihood, FixedNoiseGaussianLikelihood)
        learnt, added = (
            (torch.nan, likelihood.second_noise) if self.needs_noise else (likelihood.noise, 0.0)
        )
        self.learnt_noise = (learnt * self.noise_unit).squeeze()
        self._added_noise = (added * self.noise_unit).squeeze()

    def embed(self, x: Tensor) -> Points:
        if self.input_transform is not None:
            x = self.input_transform.preprocess_transform(x)
        return self._with_mean(x)

    def embed_query(self, x: Tensor) -> Points:
        """`embed` for test points, which an input transform may treat differently from data."""
        return self._with_mean(x if self.input_transform is None else self.input_transform(x))

    def _with_mean(self, features: Tensor) -> Points:
        if self._constant is not None:
            return Points(features, self._constant.expand(features.shape[:-1]))
        return Points(features, self.offset + self.scale * self.modules.mean_module(features))

    def noise(self, rows: Rows) -> Tensor:
        return torch.where(rows.noise.isnan(), self.learnt_noise, rows.noise + self._added_noise)

    def lazy_covariance(self, features: Tensor) -> LinearOperator:
        return KernelLinearOperator(features, features, self.kernel)
