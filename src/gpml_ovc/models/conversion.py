"""Taking over the posterior of a stock BoTorch model."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from botorch.exceptions.errors import UnsupportedError
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from botorch.models.model import Model
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.variational import VariationalStrategy
from torch import Tensor

from ..ovc import algebra
from ..ovc.distribution import read_moments
from ..ovc.rows import Rows
from ..ovc.snapshot import detached
from ..ovc.stream import Stream
from ..ovc.summary import Basis, Summary
from .memory import Archive, Memory
from .module_prior import ModulePrior
from .state import State, Tally

if TYPE_CHECKING:
    from .online_gp import OnlineVariationalGP

Online = TypeVar("Online", bound="OnlineVariationalGP")


def obstacle(model: Model) -> str | None:
    """Why a model cannot be converted, or None if it can."""
    stock = SingleTaskGP if isinstance(model, SingleTaskGP) else SingleTaskVariationalGP
    if not isinstance(model, stock):
        return "it is of another class"
    if any(
        getattr(type(model), name) is not getattr(stock, name) for name in ("forward", "posterior")
    ):
        return "it overrides forward or posterior"
    if model.num_outputs != 1 or model.batch_shape:
        return "it has several outputs or a batch shape"
    if not isinstance(model.likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
        return f"its likelihood is a {type(model.likelihood).__name__}"
    if stock is SingleTaskVariationalGP:
        strategy = model.model.variational_strategy
        if not isinstance(strategy, VariationalStrategy):
            return f"its strategy is a {type(strategy).__name__}"
        return None
    plain = (Kernel.prediction_strategy, ScaleKernel.prediction_strategy)
    for kernel in model.covar_module.modules():
        if isinstance(kernel, Kernel) and type(kernel).prediction_strategy not in plain:
            return f"its {type(kernel).__name__} has predictive equations of its own"
    return None


@detached
def convert(cls: type[Online], model: Model, least_budget: int, options: dict[str, Any]) -> Online:
    """See `OnlineVariationalGP.from_model`."""
    if (reason := obstacle(model)) is not None:
        raise UnsupportedError(
            "Expected a single-output SingleTaskGP or SingleTaskVariationalGP, but cannot convert "
            f"this {type(model).__name__}: {reason}. Build an OnlineVariationalGP from its data."
        )
    is_exact = isinstance(model, SingleTaskGP)
    inner = model if is_exact else model.model
    modules = deepcopy(
        {
            "likelihood": model.likelihood,
            "covar_module": inner.covar_module,
            "mean_module": inner.mean_module,
            "outcome_transform": getattr(model, "outcome_transform", None),
            "input_transform": getattr(model, "input_transform", None),
        }
    )
    x = inner.train_inputs[0]
    if is_exact:
        x = model._original_train_inputs if model._has_transformed_inputs else x
        options = {"inducing_points": max(len(x), least_budget), **options}
        gp = cls(x[:0], x[:0, 0], **modules, **options)
        rows = _training_rows(model, x, inner.train_targets, gp._state.prior)
        gp._state = gp._state.update(rows, gp._settings.policy, None)
    else:
        strategy = inner.variational_strategy
        x, points = (_untransformed(model, t) for t in (x, strategy.inducing_points))
        gp = cls(x[:0], x[:0, 0], **modules, inducing_points=points, **options)
        gp._state = _variational_state(model, x, points, gp._freeze(nugget=strategy.jitter_val))
    gp._settings = replace(gp._settings, provisional=False)
    return gp


def _untransformed(model: Model, x: Tensor) -> Tensor:
    if not hasattr(model, "input_transform"):
        return x.detach()
    return deepcopy(model.input_transform).eval().untransform(x.detach())


def _training_rows(model: Model, x: Tensor, targets: Tensor, prior: ModulePrior) -> Rows:
    y = prior.offset + prior.scale * targets.to(torch.float64)
    noise = torch.full_like(y, torch.nan)
    if prior.needs_noise:
        noise = model.likelihood.noise_covar.noise.to(y).expand_as(y) * prior.noise_unit
    return Rows(x.to(torch.float64, copy=True), y, noise)


def _variational_state(model: Model, x: Tensor, points: Tensor, prior: ModulePrior) -> State:
    strategy = model.model.variational_strategy
    basis = Basis.at(prior, points.to(torch.float64, copy=True))
    moments = algebra.prior_moments(basis.lower)
    if strategy.variational_params_initialized:
        distribution = deepcopy(strategy._variational_distribution)
        mean, root = read_moments(distribution())
        if getattr(strategy, "correlation_root", None) is not None:
            root = root @ strategy.correlation_root.to(root)
        moments = algebra.Moments(mean, root)

    recent, memory = Rows.empty(x), Memory.empty(x)
    if type(strategy) is VariationalStrategy and hasattr(model.model, "train_targets"):
        memory = memory.add(_training_rows(model, x, model.model.train_targets, prior))
    else:  # q(u) may know of rows that we cannot see, so it stands in for them in refits
        archive = Archive.empty(basis)
        archive.sums.c[1], archive.sums.C[1] = algebra.implied_sums(moments)
        archive.precision[1] = (
            archive.sums.C[1].trace() / prior.variance(basis.points.features).mean()
        )
        memory = replace(memory, archive=archive)
        for rows in getattr(strategy, "_exact_rows", ()):
            y, noise = prior.offset + prior.scale * rows.y, prior.noise_unit * rows.noise
            recent = recent + Rows(_untransformed(model, rows.x).to(y), y, noise)
    stream = Stream.of(Summary(basis, moments), recent, blank=False)
    return State.of(prior, stream, memory, Tally().add(memory.rows + recent, 0, has_noise=True))
