"""The prior that GPML has learnt for a task, as a BoTorch model."""

import math
from typing import Any

import torch
from botorch.models.model import Model
from botorch.models.transforms.input import InputTransform
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import LinearKernel, MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from ..models.defaults import Getter, add_log_normal_prior
from ..models.online_gp import OnlineVariationalGP
from ..models.outputs import IndependentOutputs
from ..ovc.cloning import clone
from ..ovc.snapshot import detached
from . import novelty
from .meta import MetaModel
from .network import Weights
from .residual import Hyperparameters, Outputs
from .tasks import TaskBatch


class NetworkFeatures(InputTransform):
    """Maps x to [unit-scale x, 1, the frozen network's features, its outputs]."""

    transform_on_train = transform_on_eval = transform_on_fantasize = True

    def __init__(self, model: MetaModel, weights: Weights) -> None:
        super().__init__()
        self.network = clone(model.inducing_tasks.network).requires_grad_(False)
        self.scaling = clone(model.inducing_tasks.scaling)
        for own, adapted in zip(self.network.shared(1), weights, strict=True):
            own.copy_(adapted.detach())

    def transform(self, X: Tensor) -> Tensor:
        weights = self.network.shared(1)
        x = self.scaling.inputs(X.flatten(0, -2), weights[0].dtype)
        values, features = (tensor[0] for tensor in self.network(weights, x))
        columns = [x, x.new_ones(len(x), 1), features / features.shape[-1] ** 0.5, values]
        return torch.cat(columns, dim=-1).unflatten(0, X.shape[:-1]).to(X.dtype)


class NetworkMean(Mean):
    """level + trust * scale * (the network's output), where `fit` may change only the trust."""

    def __init__(self, column: int, level: Tensor, scale: Tensor, trust: Tensor) -> None:
        super().__init__()
        self.column, self.trust = column, nn.Parameter(trust.clone())
        self.register_buffer("level", level.clone())
        self.register_buffer("scale", scale.clone())
        self.register_prior("trust_prior", NormalPrior(trust.clone(), 0.3), Getter("trust"))

    def forward(self, x: Tensor) -> Tensor:
        return self.level + self.trust * self.scale * x[..., self.column]


@detached
def _learn_task(model: MetaModel, support: TaskBatch) -> tuple[Weights, Hyperparameters, Outputs]:
    weights, shifts = model.adapted(support)
    seen = model.outputs(weights, support.x)
    return weights, novelty.infer(model.residual_gp, shifts, seen, support), seen


def as_botorch_model(model: MetaModel, x: Tensor, y: Tensor, options: dict[str, Any]) -> Model:
    """See `GPML.adapt`."""
    scaling, like = model.inducing_tasks.scaling, model.inducing_tasks.pivots
    weights, hyper, seen = _learn_task(model, scaling(TaskBatch.of(x[None], y[None]), like.dtype))
    width, num_targets = x.shape[-1], y.shape[-1]
    members = []
    for i, (level, scale) in enumerate(zip(scaling.y_mean, scaling.y_scale, strict=True)):
        own = Hyperparameters(*(field[0, i] for field in hyper)).scaled(scale.square())
        matern = MaternKernel(nu=2.5, ard_num_dims=width, active_dims=range(width))
        constant = LinearKernel(active_dims=[width])
        features = LinearKernel(active_dims=range(width + 1, width + 1 + seen.features.shape[-1]))
        least = 1e-9 * scale.square().item()
        likelihood = GaussianLikelihood(
            noise_constraint=GreaterThan(min(least, own.noise.item() / 2))
        )
        kernel = (ScaleKernel(matern) + constant + features).to(x)
        likelihood.to(x)
        # A later `fit` starts from these values, and can grow the Matérn term.
        typical = 0.01 * scale.square()
        for module, name, value, mode, spread in (
            (matern, "lengthscale", math.sqrt(5) / own.stretch, None, 1.5),
            (
                kernel.kernels[0],
                "outputscale",
                own.matern_variance,
                own.matern_variance.maximum(typical),
                3.0,
            ),
            (constant, "variance", own.level_variance, None, 3.0),
            (features, "variance", own.feature_variance, None, 2.0),
            (likelihood.noise_covar, "noise", own.noise, None, 2.0),
        ):
            setattr(module, name, value)
            add_log_normal_prior(module, name, value if mode is None else mode, spread)
        members.append(
            OnlineVariationalGP(
                x.to(like.dtype) if torch.equal(x.to(like.dtype).double(), x) else x,
                y[:, i],
                **{
                    "likelihood": likelihood,
                    "covar_module": kernel,
                    "mean_module": NetworkMean(i - num_targets, level, scale, own.trust),
                    "outcome_transform": None,
                    "input_transform": NetworkFeatures(model, weights),
                    **options,
                },
            )
        )
    return members[0] if num_targets == 1 else IndependentOutputs(*members)
