"""The prior that a BoTorch-style model's modules define, in the units of its targets."""

import math
from collections.abc import Iterable, Mapping

import gpytorch
import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import ChainedOutcomeTransform, OutcomeTransform, Standardize
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import Mean
from linear_operator.operators import KernelLinearOperator, LinearOperator
from torch import Tensor, nn

from ..likelihoods import PairwiseLikelihood
from ..ovc.cloning import clone, is_at, submodules
from ..ovc.kernels import Differences, as_function
from ..ovc.observer import Observer
from ..ovc.prior import Points, Prior
from ..ovc.rows import Rows
from .settings import Settings


class Modules(gpytorch.Module):
    """A private float64 copy of a model's mean, kernel, likelihood and transforms."""

    def __init__(
        self, modules: Mapping[str, nn.Module | None], private: Iterable[nn.Module] = ()
    ) -> None:
        """Those that are `private` already are taken as they are."""
        super().__init__()
        self.training = False
        self._modules.update(clone(dict(modules), ((module, module) for module in private)))
        for module in self.children():
            if not is_at(module, torch.float64):
                module.double()
            if any(part.training for part in submodules(module)):
                module.eval()

    def round_as(self, like: Tensor) -> None:
        """Give the values that a move to the dtype of `like` would leave."""
        if like.dtype != torch.float64:
            self._apply(
                lambda t: t.to(like).double() if t.is_floating_point() else t.to(like.device)
            )


def signature(model: nn.Module) -> list[str]:
    """What a model's modules are, in the ways that their tensors do not show."""
    kinds = Kernel | Mean | Likelihood | InputTransform | OutcomeTransform
    return sorted(
        f"{name} {type(module).__name__}" + (f"(nu={module.nu})" if "nu" in vars(module) else "")
        for name, module in model.named_modules()
        if isinstance(module, kinds)
    )


class FixedTransform(InputTransform):
    """An input transform that learns nothing from data, and so need not be shown any."""

    transform_on_train = transform_on_eval = transform_on_fantasize = True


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


class Targets:
    """How a model's likelihood and outcome transform read its targets.

    Attributes:
        warps: The outcome transforms other than a final `Standardize`.
        offset: That `Standardize`'s mean.
        scale: Its standard deviation.
        observer: The likelihood, if it is not Gaussian.
    """

    def __init__(self, modules: Modules, like: Tensor, settings: Settings) -> None:
        """`like` is a `... x d` tensor on the model's device."""
        self.warps, standardize = split_outcome_transform(modules)
        if standardize is None:
            self.offset = like.new_zeros((), dtype=torch.float64)
            self.scale = torch.ones_like(self.offset)
        else:
            self.offset, self.scale = standardize.means.squeeze(), standardize.stdvs.squeeze()
        likelihood = modules.likelihood
        self.needs_noise = isinstance(likelihood, FixedNoiseGaussianLikelihood)
        self.is_pairwise = isinstance(likelihood, PairwiseLikelihood)
        self.observer = None
        if not (self.needs_noise or isinstance(likelihood, GaussianLikelihood)):
            units = () if standardize is None else (self.offset, self.scale)
            self.observer = Observer(likelihood, settings.site_method, *units)


class ModulePrior(Targets, Prior):
    """Hyperparameters are read once: build another after they change.

    Attributes:
        learnt_noise: The noise of a row that came without one, or NaN if the likelihood has none.
        has_labels: Whether observations are yes or no, under a probit link.
    """

    def __init__(self, modules: Modules, like: Tensor, settings: Settings) -> None:
        super().__init__(modules, like, settings)
        self.modules, self.width = modules, like.shape[-1]
        self.input_transform = getattr(modules, "input_transform", None)
        self.noise_unit = self.scale.square()
        self.nugget = settings.nugget * self.noise_unit if settings.nugget else 0.0
        self.kernel = as_function(modules.covar_module, torch.float64, self.noise_unit)

        mean, likelihood = modules.mean_module, modules.likelihood
        is_constant = type(mean) is gpytorch.means.ConstantMean
        self._constant = self.offset + self.scale * mean.constant if is_constant else None

        learnt = likelihood.noise if self.observer is None and not self.needs_noise else torch.nan
        added = likelihood.second_noise if self.needs_noise else 0.0
        self.has_labels = self.observer is not None and self.observer.is_probit
        self.learnt_noise = (learnt * self.noise_unit).squeeze()
        self._added_noise = (added * self.noise_unit).squeeze()
        if self.is_pairwise:
            point = self.embed(self.scale.new_ones(1, self.width))
            self.kernel = Differences(self.kernel, point.features.shape[-1])

    def embed(self, x: Tensor) -> Points:
        if x.shape[-1] > self.width:  # a comparison stands for (f(a) - f(b)) / √2
            a, b = map(self.embed, x.split(self.width, dim=-1))
            return Points(
                torch.cat([a.features, b.features], dim=-1), (a.mean - b.mean) / math.sqrt(2)
            )
        if self.input_transform is not None:
            x = self.input_transform.preprocess_transform(x)
        return self._with_mean(x)

    def embed_query(self, x: Tensor) -> Points:
        """`embed` for test points, which an input transform may treat differently from data."""
        return self._with_mean(x if self.input_transform is None else self.input_transform(x))

    @property
    def multiplies_queries(self) -> bool:
        """Whether the input transform turns each test point into several."""
        transform = self.input_transform
        return transform is not None and transform.is_one_to_many

    def _with_mean(self, features: Tensor) -> Points:
        if self._constant is not None:
            return Points(features, self._constant.expand(features.shape[:-1]))
        return Points(features, self.offset + self.scale * self.modules.mean_module(features))

    def noise(self, rows: Rows) -> Tensor:
        noise = torch.where(rows.noise.isnan(), self.learnt_noise, rows.noise + self._added_noise)
        return noise if rows.weight is None else noise / rows.weight

    def lazy_covariance(self, features: Tensor) -> LinearOperator:
        return KernelLinearOperator(features, features, self.kernel)
