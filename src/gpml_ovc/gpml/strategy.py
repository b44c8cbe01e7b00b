"""A GPyTorch variational strategy whose inducing points are tasks."""

from typing import Any, NamedTuple

import torch
from gpytorch import Module
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ApproximateGP
from gpytorch.variational import (
    CholeskyVariationalDistribution,
    _VariationalDistribution,
    _VariationalStrategy,
)
from linear_operator import to_dense
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor, nn

from ..ovc.distribution import read_moments
from ..ovc.linalg import add_diagonal, cholesky, squared_norms, unwhiten_dual, whiten
from .inducing import InducingTasks
from .tasks import TaskBatch

VARIANTS = ("full", "lite")


class Interpolation(NamedTuple):
    """A task's value given u: mean + weights · (u - prior mean of u) + N(0, variance)."""

    weights: Tensor  # T x ... x n_u
    mean: Tensor  # T x ... x (n_u + 1): the prior means of u, and then of the task
    covariance: Tensor  # their prior covariance, in float64
    features: Tensor  # T x ... x 1 x n_u: L⁻¹ k_ut

    def variance(self) -> Tensor:
        prior = self.covariance[..., -1, -1]
        # Equation 3 mixes two kernels, so the difference can be negative.
        left = prior - squared_norms(self.features)[..., 0]
        return left.maximum(1e-6 * prior).to(self.weights.dtype)


class InducingTaskStrategy(_VariationalStrategy):
    """Equations 3 and 4 of Nguyen, Low and Jaillet (2021), for a GP with one value per task.

    The model is called on `tasks.to_tensor()`. For each task, its `forward` then receives rows of
    unit-scale outputs at that task's inputs: the inducing tasks', and then the task's own. A
    `TaskKernel` compares them. Tasks are independent given u, and q(u) is not whitened.

    Args:
        model: The `ApproximateGP` that owns this strategy.
        inducing_tasks: They are trained along with the model.
        variational_distribution: By default a `CholeskyVariationalDistribution`.
        variant: "full" (equation 4) compares the inducing tasks with each other at each task's
            inputs. "lite" (equation 3) compares them once, at fixed pivots.
        noise: The starting value of the paper's σ_n², the learnt noise on u.
    """

    def __init__(
        self,
        model: ApproximateGP,
        inducing_tasks: InducingTasks,
        variational_distribution: _VariationalDistribution | None = None,
        variant: str = "full",
        noise: float | Tensor = 0.05,
    ) -> None:
        if variant not in VARIANTS:
            raise ValueError(f"Expected variant to be one of {VARIANTS}, but got {variant!r}.")
        Module.__init__(self)
        object.__setattr__(self, "model", model)
        like = inducing_tasks.pivots
        if variational_distribution is None:
            variational_distribution = CholeskyVariationalDistribution(len(inducing_tasks)).to(like)
        self.inducing_tasks, self.variant = inducing_tasks, variant
        self._variational_distribution = variational_distribution
        self.log_noise = nn.Parameter(torch.as_tensor(noise).to(like).log())
        self.register_buffer("variational_params_initialized", like.new_zeros((), dtype=torch.long))

    @property
    def noise(self) -> Tensor:
        """The variance of the noise on u."""
        return self.log_noise.exp() + 1e-6

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """p(u), with the inducing tasks compared at the pivots."""
        tasks = self.inducing_tasks
        prior = self.model.forward(tasks.outputs(tasks.pivots).flatten(1))
        covariance = add_diagonal(to_dense(prior.lazy_covariance_matrix), self.noise.unsqueeze(-1))
        return MultivariateNormal(prior.mean, DenseLinearOperator(covariance))

    @property
    def variational_distribution(self) -> torch.distributions.Distribution:
        """q(u), which starts as the prior."""
        if not self.variational_params_initialized:
            with torch.no_grad():
                self._variational_distribution.initialize_variational_distribution(
                    self.prior_distribution
                )
                self.variational_params_initialized.fill_(1)
        return self._variational_distribution()

    def interpolate(self, batch: TaskBatch) -> Interpolation:
        """The conditional of each unit-scale task's value given u."""
        rows = torch.cat([self.inducing_tasks.outputs(batch.x), batch.y[None]])
        # With padding zeroed and the rest scaled up, a mean over all columns is one over real ones.
        mask = batch.mask.flatten(1).to(rows.dtype)
        count = mask.sum(-1, keepdim=True)
        rows = (rows.flatten(2) * (mask * (mask.shape[-1] / count.clamp_min(1)).sqrt())).transpose(
            0, 1
        )
        extra = (slice(None), *[None] * len(self._variational_distribution.batch_shape))
        joint = self.model.forward(rows[extra])
        covariance = to_dense(joint.lazy_covariance_matrix).double()
        among, across = covariance[..., :-1, :-1], covariance[..., -1:, :-1]
        if self.variant == "lite":
            among = self.prior_distribution.lazy_covariance_matrix.to_dense().double()
        else:
            among = add_diagonal(among, self.noise.unsqueeze(-1))
        lower = cholesky(among)
        # w = (K_uu + σ_n² I)⁻¹ k_ut. A task with no points keeps its prior.
        features = whiten(across * (count > 0)[..., None][extra], lower)
        weights = unwhiten_dual(features, lower).squeeze(-2)
        return Interpolation(weights.to(rows.dtype), joint.mean, covariance, features)

    def __call__(self, x: Tensor, prior: bool = False, **_: Any) -> MultivariateNormal:
        tasks = self.inducing_tasks
        batch = TaskBatch.unpack(x, len(tasks.scaling.x_mean), len(tasks.scaling.y_mean))
        given = self.interpolate(tasks.scaling(batch, tasks.pivots.dtype))
        u = read_moments(self.prior_distribution if prior else self.variational_distribution)
        w = given.weights
        mean = given.mean[..., -1] + (w * (u.mean.to(w) - given.mean[..., :-1])).sum(-1)
        variance = given.variance() + squared_norms(w.unsqueeze(-2) @ u.root.to(w))[..., 0]
        mean, variance = (t.movedim(0, -1) for t in torch.broadcast_tensors(mean, variance))
        return MultivariateNormal(mean, DiagLinearOperator(variance.contiguous()))
