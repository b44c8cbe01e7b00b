"""A trained model's predictions, in the user's units."""

from functools import partial

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator, MatmulLinearOperator
from torch import Tensor

from ..ovc.predictive import IndependentNormals, PredictiveNormal, without_floor
from ..ovc.prior import Points
from . import novelty, residual
from .meta import MetaModel
from .residual import Hyperparameters, Outputs
from .tasks import TaskBatch

NUM_TEST_DRAWS = 10


class _TaskNormal(PredictiveNormal):
    """Its slices and multiples have no floor on their variances either."""

    @property
    def variance(self) -> Tensor:
        return without_floor(self).variance if self._joint is None else super().variance


def learn_tasks(
    model: MetaModel, support: TaskBatch, query: Tensor
) -> tuple[Hyperparameters, Outputs]:
    """At unit scale: each task's residual GP, and its network at the support and the queries."""
    outputs, shifts = model.run(support, query)
    seen = outputs.first(support.x.shape[1])
    return novelty.infer(model.residual_gp, shifts, seen, support), outputs


def predict(
    model: MetaModel, support: TaskBatch, query: Tensor, batch: torch.Size
) -> MultivariateNormal:
    """The distribution at `T x q x d` queries, with the T tasks reshaped to `batch`."""
    scaling, dtype = model.inducing_tasks.scaling, model.inducing_tasks.pivots.dtype
    method = _with_residual if model.method.residual else _network_alone
    with torch.inference_mode(False), torch.no_grad():
        support = support._replace(mask=support.mask.clone())  # inner steps save it for backward
        normals = method(model, scaling(support, dtype), scaling.inputs(query, dtype), batch)
    return normals[0] if len(normals) == 1 else IndependentNormals.of(normals)


def _with_residual(
    model: MetaModel, support: TaskBatch, query: Tensor, batch: torch.Size
) -> list[MultivariateNormal]:
    scaling = model.inducing_tasks.scaling
    hyper, outputs = model.in_chunks(partial(learn_tasks, model), support, query)
    # In the user's units but for their mean, which is added at the end
    hyper = hyper.scaled(scaling.y_scale.square())._replace(trust=hyper.trust * scaling.y_scale)
    points, kernel = (
        residual.TaskPrior.points(hyper, outputs),
        residual.FeatureKernel(query.shape[-1]),
    )
    y, noise = (support.y * scaling.y_scale).mT, hyper.noise.unsqueeze(-1)
    normals = []
    for i, level in enumerate(scaling.y_mean):

        def part(tensor: Tensor, i: int = i) -> Tensor:
            return tensor[:, i].reshape(*batch, *tensor.shape[2:])

        own = Points(*map(part, points))
        prediction = residual.at_queries(kernel, own, part(y), part(support.mask.mT), part(noise))
        features, mean = prediction.points
        prediction = prediction.process.at(Points(features, mean + level))
        normals.append(_TaskNormal.of(prediction, query.dtype, part(noise)))
    return normals


def _network_alone(
    model: MetaModel, support: TaskBatch, query: Tensor, batch: torch.Size
) -> list[MultivariateNormal]:
    scaling, draws = model.inducing_tasks.scaling, None
    if model.method.variant == "bayes":  # the same draws for every task and call
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(
            NUM_TEST_DRAWS, 1, len(model.group), generator=generator, device="cpu"
        ).to(query)

    def sample(support: TaskBatch, x: Tensor) -> Tensor:
        return model.sampled_values(support, x, draws).movedim(0, -1)

    samples = scaling.targets(model.in_chunks(sample, support, query).mT).mT
    samples = samples.reshape(*batch, *samples.shape[1:])
    noises = model.residual_gp.calibration_at(support.mask.sum(1)) * scaling.y_scale.square()
    noises = noises.to(query).view(*batch, 1, -1)
    normals = []
    for values, noise in zip(samples.unbind(-2), noises.unbind(-1), strict=True):
        mean = values.mean(-1)
        root = (values - mean.unsqueeze(-1)) / values.shape[-1] ** 0.5
        covariance = MatmulLinearOperator(root, root.mT) + DiagLinearOperator(noise.expand_as(mean))
        normals.append(without_floor(MultivariateNormal(mean, covariance)))
    return normals
