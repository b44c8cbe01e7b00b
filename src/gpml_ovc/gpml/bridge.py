"""The prior that GPML has learnt for a task, as a BoTorch model."""

import math
from typing import Any

import torch
from botorch.models.model import Model
from gpytorch import Module
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import LinearKernel, MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from ..models.construction import Private, template
from ..models.defaults import Getter, add_log_normal_prior, set_hyperparameter
from ..models.module_prior import FixedTransform
from ..models.online_gp import OnlineVariationalGP
from ..models.outputs import IndependentOutputs
from ..ovc.cloning import clone
from ..ovc.snapshot import detached
from . import novelty
from .meta import MetaModel
from .network import Weights
from .residual import Hyperparameters
from .tasks import TaskBatch


class NetworkFeatures(FixedTransform):
    """Maps x to [unit-scale x, 1, the frozen network's features, its outputs]."""

    def __init__(self, model: MetaModel, weights: Weights) -> None:
        super().__init__()
        self.network = clone(model.inducing_tasks.network).requires_grad_(False)
        self.scaling = clone(model.inducing_tasks.scaling)
        for own, adapted in zip(self.network.shared(1), weights, strict=True):
            own.copy_(adapted.detach())
        self.training = False

    def transform(self, X: Tensor) -> Tensor:
        weights = self.network.shared(1)
        x = self.scaling.inputs(X.flatten(0, -2), weights[0].dtype)
        values, features = (tensor[0] for tensor in self.network(weights, x))
        columns = [x, x.new_ones(len(x), 1), features / features.shape[-1] ** 0.5, values]
        return torch.cat(columns, dim=-1).unflatten(0, X.shape[:-1]).to(X.dtype)


class NetworkMean(Mean):
    """level + trust * scale * (the network's output), where `fit` may change only the trust."""

    def __init__(self, column: int) -> None:
        super().__init__()
        one = torch.ones((), dtype=torch.float64, device="cpu")
        self.column, self.trust = column, nn.Parameter(one.clone())
        self.register_buffer("level", 0 * one)
        self.register_buffer("scale", one.clone())
        self.register_prior("trust_prior", NormalPrior(one, 0.3), Getter("trust"))

    def forward(self, x: Tensor) -> Tensor:
        return self.level + self.trust * self.scale * x[..., self.column]


class _TaskModules(nn.Module):
    """The mean, kernel and likelihood of `ResidualGP`'s model for one target, on those features."""

    def __init__(self, width: int, num_features: int, column: int) -> None:
        super().__init__()
        matern = MaternKernel(nu=2.5, ard_num_dims=width, active_dims=range(width))
        constant = LinearKernel(active_dims=[width])
        features = LinearKernel(active_dims=range(width + 1, width + 1 + num_features))
        self.mean_module = NetworkMean(column)
        self.covar_module = ScaleKernel(matern) + constant + features
        self.likelihood = GaussianLikelihood(noise_constraint=GreaterThan(0.0))
        shapes, spreads = [(width,), (), (), (), ()], [1.5, 3.0, 3.0, 2.0, 2.0]
        for (module, name), shape, spread in zip(self._places(), shapes, spreads, strict=True):
            add_log_normal_prior(module, name, torch.ones(shape, device="cpu"), spread)

    def _places(self) -> list[tuple[Module, str]]:
        scaled, constant, features = self.covar_module.kernels
        return [
            (scaled.base_kernel, "lengthscale"),
            (scaled, "outputscale"),
            (constant, "variance"),
            (features, "variance"),
            (self.likelihood.noise_covar, "noise"),
        ]

    def fill(self, hyper: Hyperparameters, level: Tensor, scale: Tensor) -> None:
        """Take unit-scale hyperparameters, as values and as the modes of priors for a later fit."""
        unit, mean = scale.square(), self.mean_module
        own = hyper.scaled(unit)
        mean.level.copy_(level)
        mean.scale.copy_(scale)
        mean.trust.copy_(own.trust)
        mean.trust_prior.loc.copy_(own.trust)
        least = torch.minimum(1e-9 * unit, own.noise / 2)
        self.likelihood.noise_covar.raw_noise_constraint.lower_bound.copy_(least)
        lengthscale, variance = math.sqrt(5) / own.stretch, own.matern_variance
        values = [lengthscale, variance, own.level_variance, own.feature_variance, own.noise]
        for (module, name), value in zip(self._places(), values, strict=True):
            set_hyperparameter(module, name, value)
            # A fit may have to grow the Matérn term.
            mode = value.maximum(0.01 * unit) if name == "outputscale" else value
            getattr(module, f"{name}_prior").loc.copy_(mode.log())


@detached
def as_botorch_model(model: MetaModel, x: Tensor, y: Tensor, options: dict[str, Any]) -> Model:
    """See `GPML.adapt`."""
    scaling, dtype = model.inducing_tasks.scaling, model.inducing_tasks.pivots.dtype
    support = scaling(TaskBatch.of(x[None], y[None]), dtype)
    weights, shifts = model.adapted(support)
    seen = model.outputs(weights, support.x)
    hyper = novelty.infer(model.residual_gp, shifts, seen, support)
    if torch.equal(x.to(dtype).double(), x):
        x = x.to(dtype)
    members = []
    for i, (level, scale) in enumerate(zip(scaling.y_mean, scaling.y_scale, strict=True)):
        sizes = x.shape[-1], seen.features.shape[-1], i - y.shape[-1]
        own = clone(template(_TaskModules, sizes, x.device))
        own.fill(Hyperparameters(*(field[0, i] for field in hyper)), level, scale)
        modules = {**own._modules, "input_transform": NetworkFeatures(model, weights)}
        private = {name: Private(module) for name, module in modules.items()}
        arguments = {**private, "outcome_transform": None, **options}
        members.append(OnlineVariationalGP(x, y[:, i], **arguments))
    return members[0] if len(members) == 1 else IndependentOutputs(*members)
