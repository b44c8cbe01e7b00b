"""Taking over the posterior of a stock BoTorch model."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from botorch.exceptions.errors import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.kernels import CategoricalKernel
from botorch.models.model import Model
from gpytorch.kernels import GridInterpolationKernel, InducingPointKernel
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    _OneDimensionalLikelihood,
)
from gpytorch.variational import VariationalStrategy
from torch import Tensor

from ..ovc import algebra
from ..ovc.cloning import clone
from ..ovc.distribution import read_moments
from ..ovc.linalg import whiten
from ..ovc.rows import Rows
from ..ovc.snapshot import detached
from ..ovc.strategy import OVCVariationalStrategy
from ..ovc.stream import EXACT_ROWS, Stream
from ..ovc.summary import Basis, Summary
from .memory import Archive, Memory
from .module_prior import ModulePrior
from .slicing import for_output
from .state import State, Tally

if TYPE_CHECKING:
    from .online_gp import OnlineVariationalGP

Online = TypeVar("Online", bound="OnlineVariationalGP")


def members(model: Model) -> list[Model]:
    """A model as a list of models with one output each, where it can be split."""
    if isinstance(model, ModelListGP):
        return [single for member in model.models for single in members(member)]
    if type(model) is not SingleTaskGP or model.num_outputs == 1 or model.batch_shape:
        return [model]
    singles = []
    for i in range(model.num_outputs):
        single = copy(model)
        single._modules = dict(model._modules)
        for name in ("likelihood", "covar_module", "mean_module", "outcome_transform"):
            if hasattr(model, name):
                setattr(single, name, for_output(getattr(model, name), i, model.num_outputs))
        single.train_inputs, single.train_targets = (
            (model.train_inputs[0][i],),
            model.train_targets[i],
        )
        if model._has_transformed_inputs:
            single._original_train_inputs = model._original_train_inputs[i]
        single._num_outputs, single._aug_batch_shape = 1, torch.Size()
        singles.append(single)
    return singles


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
    if not isinstance(
        model.likelihood,
        GaussianLikelihood | FixedNoiseGaussianLikelihood | _OneDimensionalLikelihood,
    ):
        return f"its likelihood is a {type(model.likelihood).__name__}"
    try:
        _raw_inputs(model)
    except NotImplementedError:
        return "its input transform cannot be undone"
    if stock is SingleTaskVariationalGP:
        strategy = model.model.variational_strategy
        if not isinstance(strategy, VariationalStrategy):
            return f"its strategy is a {type(strategy).__name__}"
        return None
    for kernel in model.covar_module.modules():
        if isinstance(kernel, InducingPointKernel | GridInterpolationKernel):
            return f"its {type(kernel).__name__} has predictive equations of its own"
    return None


@detached
def convert(cls: type[Online], model: Model, options: dict[str, Any]) -> Online:
    """See `OnlineVariationalGP.from_model`."""
    if (reason := obstacle(model)) is not None:
        raise UnsupportedError(
            "Expected a SingleTaskGP or a single-output SingleTaskVariationalGP, but cannot "
            f"convert this {type(model).__name__}: {reason}. Build an OnlineVariationalGP from "
            f"its data."
        )
    is_exact = isinstance(model, SingleTaskGP)
    inner = model if is_exact else model.model
    modules = clone(
        {
            "likelihood": model.likelihood,
            "covar_module": inner.covar_module,
            "mean_module": inner.mean_module,
            "outcome_transform": getattr(model, "outcome_transform", None),
            "input_transform": getattr(model, "input_transform", None),
        }
    )
    categorical = (k for k in inner.covar_module.modules() if isinstance(k, CategoricalKernel))
    columns = (k.active_dims.tolist() for k in categorical if k.active_dims is not None)
    options.setdefault("cat_dims", next(columns, None))
    x, budget = _raw_inputs(model), options.pop("inducing_points", None)
    if is_exact:
        budget = max(len(x), EXACT_ROWS) if budget is None else budget
        gp = cls(x[:0], x[:0, 0], **modules, inducing_points=budget, **options)
        rows = _training_rows(model, x, inner.train_targets, gp._state.prior)
        gp._state = gp._state.update(rows, gp._settings, hold_all=True)
    else:
        strategy = inner.variational_strategy
        points = _untransformed(model, strategy.inducing_points)
        if budget is not None:
            raise UnsupportedError(
                "Expected no inducing_points, as a variational model brings its own. Convert it, "
                "and then assign to the result's `inducing_points`."
            )
        gp = cls(x[:0], x[:0, 0], **modules, inducing_points=points, **options)
        gp._settings = replace(gp._settings, nugget=strategy.jitter_val)
        gp._state = _variational_state(model, x, points, gp._freeze())
    gp._settings = replace(gp._settings, provisional=False)
    return gp


def _raw_inputs(model: Model) -> Tensor:
    (x,) = getattr(model, "model", model).train_inputs
    if isinstance(model, SingleTaskGP):
        if not model._has_transformed_inputs:
            return x
        original = model._original_train_inputs  # out of date after `set_train_data`
        transformed = clone(model.input_transform).eval().preprocess_transform(original)
        if transformed.shape == x.shape and torch.allclose(transformed, x):
            return original
    return _untransformed(model, x)


def _untransformed(model: Model, x: Tensor) -> Tensor:
    if not hasattr(model, "input_transform"):
        return x.detach()
    return clone(model.input_transform).eval().untransform(x.detach())


def _training_rows(model: Model, x: Tensor, targets: Tensor, prior: ModulePrior) -> Rows:
    y = prior.offset + prior.scale * targets.to(torch.float64)
    noise = torch.full_like(y, torch.nan)
    if prior.needs_noise:
        noise = model.likelihood.noise_covar.noise.to(y).expand_as(y) * prior.noise_unit
    rows = Rows(x.to(torch.float64, copy=True), y, noise)
    return rows if prior.observer is None else prior.observer.label(rows, "its targets", {})


def _variational_state(model: Model, x: Tensor, points: Tensor, prior: ModulePrior) -> State:
    strategy = model.model.variational_strategy
    basis = Basis.at(prior, points.to(torch.float64, copy=True))
    moments = algebra.prior_moments(basis.lower)
    if isinstance(strategy, OVCVariationalStrategy):
        moments = strategy._current().summary.moments
    elif strategy.variational_params_initialized:
        moments = read_moments(clone(strategy._variational_distribution)())

    recent, memory, sums = Rows.empty(x), Memory.empty(x), algebra.implied_sums(moments)
    if type(strategy) is VariationalStrategy and hasattr(model.model, "train_targets"):
        rows = _training_rows(model, x, model.model.train_targets, prior)
        memory, _ = memory.add(rows).revisited(basis, recent, prior.observer)
    if sums.C.trace() > 2 * Archive.empty(basis).absorb(memory.rows).sums.C.sum(
        0
    ).trace() or not len(memory.rows):
        # q(u) knows of rows that we cannot see, so it stands in for all of them in refits.
        archive = Archive.empty(basis)
        archive.sums.c[1], archive.sums.C[1] = sums
        constant = whiten(torch.ones_like(sums.c), basis.lower)  # 1 ≈ φᵀ L⁻¹ 1
        archive.level[1], archive.precision[1] = (
            sums.C @ constant,
            (constant @ sums.C @ constant).abs(),
        )
        memory = replace(Memory.empty(x), archive=archive)
    for rows in getattr(strategy, "_exact_rows", ()):
        y, noise = prior.offset + prior.scale * rows.y, prior.noise_unit * rows.noise
        recent = recent + Rows(_untransformed(model, rows.x).to(y), y, noise)
    stream = Stream.of(Summary(basis, moments), recent, blank=False)
    return State.of(prior, stream, memory, Tally.of(memory.rows + recent))
