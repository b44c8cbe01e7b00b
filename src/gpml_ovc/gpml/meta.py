"""From a task's support to its predictions, at unit scale: initialise, adapt, and correct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import torch
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel
from gpytorch.models import ApproximateGP
from gpytorch.variational import DeltaVariationalDistribution
from linear_operator.operators import DenseLinearOperator
from torch import Tensor, nn
from torch.func import vmap

from . import residual
from .inducing import CHUNK_SIZE, InducingTasks
from .kernel import TaskKernel
from .network import TaskNetwork, Weights, default_network
from .novelty import evidence_size
from .residual import Outputs, ResidualGP
from .scaling import Scaling
from .strategy import InducingTaskStrategy
from .tasks import TaskBatch

Loss = Callable[[Tensor, Tensor], Tensor]
T = TypeVar("T")

NUM_TRAINING_DRAWS = 5
"""Samples of the weights per task in the "bayes" variant."""


@dataclass(frozen=True)
class Method:
    """The arguments of `GPML` that say how a task is learnt."""

    num_inducing_tasks: int
    variant: str
    inner_steps: int
    inner_lr: float
    learn_inner_lr: bool
    first_order: bool
    residual: bool
    task_weights: Sequence[str] | None
    hyperparameters: str
    standardize: bool
    noise: float
    spread: float


class Initialiser(ApproximateGP):
    """The GP from tasks to their starting weights, with one set of hyperparameters per group.

    Its u is a point estimate: the inducing tasks' weights, and their residual GPs' log variances.
    """

    def __init__(self, inducing_tasks: InducingTasks, num_groups: int, method: Method) -> None:
        groups = torch.Size([num_groups])
        shifts = torch.Size([3 * len(inducing_tasks.scaling.y_mean)])
        super().__init__(
            InducingTaskStrategy(
                self,
                inducing_tasks,
                DeltaVariationalDistribution(len(inducing_tasks), shifts),
                variant="lite" if method.variant == "lite" else "full",
                noise=torch.full(groups, method.noise),
            )
        )

        def logarithmic() -> Positive:
            return Positive(transform=torch.exp, inv_transform=torch.log)

        kernel = TaskKernel(batch_shape=groups, lengthscale_constraint=logarithmic())
        self.covar_module = ScaleKernel(
            kernel, batch_shape=groups, outputscale_constraint=logarithmic()
        )
        kernel.lengthscale, self.covar_module.outputscale = 1.0, 0.01

    def forward(self, rows: Tensor) -> MultivariateNormal:
        covariance = DenseLinearOperator(self.covar_module.forward(rows, rows))
        return MultivariateNormal(rows.new_zeros(covariance.shape[:-1]), covariance)


class MetaModel(nn.Module):
    """All that meta-training learns."""

    group: Tensor  # of each weight's GP hyperparameters

    def __init__(
        self,
        module: nn.Module | None,
        scaling: Scaling,
        method: Method,
        loss: Loss | None,
        num_rows: int = 0,
    ) -> None:
        """With no `module`, the default network for `num_rows` observations."""
        super().__init__()
        if module is None:
            module = default_network(len(scaling.x_mean), len(scaling.y_mean), num_rows)
        network = TaskNetwork(module, method.task_weights)
        self.method = method
        object.__setattr__(self, "loss", loss)
        self.inducing_tasks = InducingTasks(
            network, scaling, method.num_inducing_tasks, method.spread
        )
        layer = torch.tensor(network.layers).repeat_interleave(torch.tensor(network.sizes))
        groups = {"shared": 0 * layer, "layer": layer, "weight": torch.arange(len(layer))}
        self.register_buffer("group", groups[method.hyperparameters], persistent=False)
        if method.num_inducing_tasks:
            self.initialiser = Initialiser(self.inducing_tasks, int(self.group.max()) + 1, method)
        rates = torch.full((int(layer.max()) + 1,), method.inner_lr).log()
        self.log_inner_lr = nn.Parameter(rates, requires_grad=method.learn_inner_lr)
        self.residual_gp = ResidualGP(len(scaling.x_mean), len(scaling.y_mean))
        self.eval()

    def initialise(self, support: TaskBatch, draws: Tensor | None = None) -> tuple[Weights, Tensor]:
        """Starting weights, and `T x m x 3` shifts of the residual GP's log variances.

        With `T x P` standard normal `draws` the weights are samples. With `S x T x P`, the S sets
        of T samples follow each other.
        """
        network, offsets = self.inducing_tasks.network, self.inducing_tasks.offsets
        count, shots, num_targets = support.y.shape
        if not len(offsets) or not shots:
            weights = network.shared(count * (1 if draws is None else draws.shape[:-2].numel()))
            return weights, offsets.new_zeros(count, num_targets, 3)
        strategy = self.initialiser.variational_strategy
        given = strategy.interpolate(support)
        w = given.weights
        shifts = w[:, 0] @ strategy._variational_distribution.variational_mean.mT
        # θ = μ + wᵀ (θ_u - μ)
        if w.shape[1] == 1:
            theta = torch.addmm(network.mean(), w[:, 0], offsets)
        else:
            theta = network.mean() + torch.einsum("tpu,up->tp", w[:, self.group], offsets)
        if draws is not None:
            variance = given.variance() + (0 if self.method.inner_steps else strategy.noise)
            theta = (theta + draws * variance.sqrt()[:, self.group]).flatten(0, -2)
        return network.split(theta), shifts.view(count, num_targets, 3)

    def task_losses(self, values: Tensor, batch: TaskBatch) -> Tensor:
        """Each task's mean loss over its observed points."""
        if self.loss is None:
            total = ((values - batch.y).square() * batch.mask).sum((1, 2))
            return total / batch.mask.sum((1, 2)).clamp_min(1)
        # One point at a time, so that a loss may reduce over its batch or not.
        y, seen = batch.y.where(batch.mask, values.detach()), batch.mask.any(-1)
        loss = cast(Callable[[Tensor, Tensor], Tensor], self.loss)
        pointwise = vmap(lambda a, b: loss(a[None], b[None]).mean())
        losses = pointwise(values.flatten(0, 1), y.flatten(0, 1)).view(seen.shape)
        return losses.where(seen, 0.0).sum(1) / seen.sum(1).clamp_min(1)

    def descend(self, weights: Weights, support: TaskBatch) -> Weights:
        """The weights after gradient steps on each task's own support."""
        if not self.method.inner_steps or not support.y.shape[1]:
            return weights
        network, is_training = self.inducing_tasks.network, torch.is_grad_enabled()
        rates = (-self.log_inner_lr.exp()).unbind()
        count, second_order = self.method.inner_steps, is_training and not self.method.first_order
        if network.is_mlp and not len(self.inducing_tasks):
            losses = partial(self.task_losses, batch=support)
            weights, count = network.first_step(support.x, losses, rates, second_order), count - 1
        for _ in range(count):
            with torch.enable_grad():
                start = weights if is_training else [w.detach().requires_grad_() for w in weights]
                # Tasks share no weights here, so the gradient of the sum holds each one's own.
                loss = self.task_losses(network(start, support.x)[0], support).sum()
                slopes = torch.autograd.grad(
                    loss, start, create_graph=second_order, materialize_grads=True
                )
            steps = zip(slopes, network.layers, weights, strict=True)
            # The sum takes the slope's memory layout, which its own gradient will have too.
            weights = [(slope * rates[layer]).add_(w) for slope, layer, w in steps]
        return weights

    def adapted(self, support: TaskBatch, draws: Tensor | None = None) -> tuple[Weights, Tensor]:
        """`initialise`, and then `descend`."""
        weights, shifts = self.initialise(support, draws)
        return self.descend(weights, support), shifts

    def outputs(self, weights: Weights, x: Tensor) -> Outputs:
        values, features = self.inducing_tasks.network(weights, x)
        return Outputs(x.double(), values.double(), features.double() / features.shape[-1] ** 0.5)

    def run(
        self, support: TaskBatch, x: Tensor, draws: Tensor | None = None
    ) -> tuple[Outputs, Tensor]:
        """The adapted networks at the support and then at x, and the shifts."""
        weights, shifts = self.adapted(support, draws)
        return self.outputs(weights, torch.cat([support.x, x], dim=1)), shifts

    def sampled_values(self, support: TaskBatch, x: Tensor, draws: Tensor | None) -> Tensor:
        """The `S x T x n x m` outputs of the adapted networks, with no residual GP."""
        weights, _ = self.initialise(support, draws)
        count = 1 if draws is None else len(draws)
        if draws is not None:
            support = TaskBatch(*(t.repeat(count, 1, 1) for t in support))
            x = x.repeat(count, 1, 1)
        values, _ = self.inducing_tasks.network(self.descend(weights, support), x)
        return values.unflatten(0, (count, -1))

    def moments(
        self, support: TaskBatch, x: Tensor, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The `T x n x m` means and variances of the targets, for a task like the past ones."""
        outputs, shifts = self.run(support, x, draws)
        mean, variance, misfit = residual.marginals(self.residual_gp(shifts), outputs, support)
        return mean, variance * self.residual_gp.task_scale(misfit, support.mask.sum(1))[:, None]

    def chunk_size(self, shots: int, queries: int) -> int:
        """How many tasks to predict at once."""
        inducing = self.inducing_tasks
        points = shots * (len(inducing) + 1) + queries
        size = len(self.group) + points * inducing.network.width
        if self.method.residual:
            size += len(inducing.scaling.y_mean) * evidence_size(shots)
        room = CHUNK_SIZE if inducing.offsets.is_cpu else 64 * CHUNK_SIZE
        # Each chunk reads all inducing tasks' weights, so it may as well be as large as they are.
        return max(max(room, inducing.offsets.numel()) // size, 1)

    def in_chunks(self, function: Callable[..., T], support: TaskBatch, x: Tensor) -> T:
        """`function(support, x)`, a few tasks at a time, so that memory stays bounded."""
        count, step = len(x), self.chunk_size(support.x.shape[1], x.shape[1])
        if step >= count:
            return function(support, x)
        parts = [slice(start, start + step) for start in range(0, count, step)]
        return _join([function(support.select(part), x[part]) for part in parts])

    def training_loss(self, support: TaskBatch, query: TaskBatch, typical: Tensor) -> Tensor:
        """The meta-objective. `typical` marks the tasks with the number of shots asked for."""
        draws = None
        if self.method.variant == "bayes":
            samples = () if self.method.residual else (NUM_TRAINING_DRAWS,)
            draws = support.y.new_empty(*samples, len(support.y), len(self.group)).normal_()
        if not self.method.residual:
            values = self.sampled_values(support, query.x, draws)
            return torch.stack([self.task_losses(sample, query) for sample in values]).mean()
        mean, variance = self.moments(support, query.x, draws)
        losses = (query.y - mean).square() / variance + variance.log()
        # Plain likelihood neglects the hard queries, which make up most of the squared error.
        # Weighting by a power of the variance (β-NLL; Seitzer et al., 2022) keeps the optimum.
        typical, counts = typical[:, None, None], query.mask.sum((1, 2), keepdim=True)
        weights, is_usual = variance.detach().pow(0.3), query.mask & typical
        usual = (weights * is_usual).sum() / is_usual.sum().clamp_min(1) + 1e-12
        weights = (weights / usual).where(typical, 0.3) * query.mask / (len(counts) * counts)
        return (weights * losses).sum()


def _join(parts: Sequence[Any]) -> Any:
    """Concatenate tensors, or each field of nested tuples of them."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return getattr(parts[0], "_make", tuple)(map(_join, zip(*parts, strict=True)))
