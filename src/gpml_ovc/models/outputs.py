"""Several independent outputs as one model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from botorch.models import ModelListGP
from botorch.models.transforms.outcome import Bilog, Log, OutcomeTransform, Power
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import ListSampler, MCSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.priors import Prior
from linear_operator.operators import DiagLinearOperator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..likelihoods import PairwiseLikelihood
from ..ovc.predictive import without_floor
from ..ovc.rows import ArrayLike, as_tensor
from ..progress import Progress
from .defaults import default_likelihood

_MODULES = ("likelihood", "covar_module", "mean_module", "outcome_transform", "input_transform")


class IndependentOutputs(ModelListGP):
    """One `OnlineVariationalGP` per output, in `models`, each with its own inducing points.

    Targets are `... x n x m`, with NaN wherever an output was not observed.
    """

    def fit(self, **options: Any) -> Self:
        return self._change_each(lambda _, model: model.fit(**options))

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        self.fit()
        return mll.eval()

    def update(
        self,
        X: ArrayLike,
        Y: ArrayLike | None = None,
        Yvar: ArrayLike | None = None,
        **row_arguments: Any,
    ) -> Self:
        if isinstance(X, DataLoader):
            return self.update_from(X)
        arguments = self._by_output(X, Y, Yvar, row_arguments)
        return self._change_each(
            lambda i, model: model.update(X, *arguments[i][:2], **arguments[i][2])
        )

    def update_from(self, batches: Iterable[Sequence[ArrayLike]], progress: bool = True) -> Self:
        with self._changing():
            absorb_batches(self, batches, progress)
        return self

    def remove(self, X: ArrayLike, Y: ArrayLike, **row_arguments: Any) -> Self:
        parts = self._by_output(X, Y, None, row_arguments)
        return self._change_each(lambda i, model: model.remove(X, parts[i][0], **parts[i][2]))

    def reset(self) -> Self:
        return self._change_each(lambda _, model: model.reset())

    def merge(self, other: "IndependentOutputs") -> Self:
        if not isinstance(other, ModelListGP) or other.num_outputs != self.num_outputs:
            raise TypeError(
                f"Expected a model with {self.num_outputs} outputs, but got {other.num_outputs}."
            )
        return self._change_each(lambda i, model: model.merge(other.models[i]))

    def condition_on_observations(
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike | None = None, **row_arguments: Any
    ) -> Self:
        if isinstance(X, list) and isinstance(
            X[0], Tensor
        ):  # ModelListGP's form: inputs per output
            return super().condition_on_observations(
                X, Y, **({} if noise is None else {"noise": noise})
            )
        arguments = zip(self.models, self._by_output(X, Y, noise, row_arguments), strict=True)
        return type(self)(
            *(m.condition_on_observations(X, y, s, **more) for m, (y, s, more) in arguments)
        )

    def fantasize(self, X: Tensor, sampler: MCSampler, *args: Any, **kwargs: Any) -> Self:
        # A plain list would give every output the same draws, as if they were perfectly correlated.
        if not isinstance(sampler, ListSampler) and X.shape[-2]:
            batch = torch.broadcast_shapes(X.shape[:-2], self.batch_shape)
            draws = standard_normal_draws(
                sampler, X.new_empty(*batch, X.shape[-2], 0), self.num_outputs
            )
            sampler = ListSampler(*(_FixedDraws(z, len(batch)) for z in draws.unbind(-1)))
        return super().fantasize(X, sampler, *args, **kwargs)

    def posterior(self, X: ArrayLike, *args: Any, **kwargs: Any) -> Posterior:
        x = X if isinstance(X, Tensor) else self.models[0]._as_inputs(X)
        posterior = super().posterior(x, *args, **kwargs)
        if type(posterior) is GPyTorchPosterior:
            posterior.distribution = without_floor(posterior.distribution)
        return posterior

    def predict(self, X: ArrayLike) -> Tensor:
        return torch.cat(
            torch.broadcast_tensors(*(model.predict(X) for model in self.models)), dim=-1
        )

    def log_predictive(
        self, X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike | None = None, **row_arguments: Any
    ) -> Tensor:
        """One score a row: the sum over the outputs that it has."""
        arguments = zip(self.models, self._by_output(X, Y, Yvar, row_arguments), strict=True)
        scores = torch.stack([m.log_predictive(X, y, s, **more) for m, (y, s, more) in arguments])
        return scores.nansum(0).masked_fill(scores.isnan().all(0), torch.nan)

    def summary(self) -> list[dict[str, Any]]:
        return [model.summary() for model in self.models]

    @property
    def inducing_points(self) -> list[Tensor]:
        return [model.inducing_points for model in self.models]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._changing():
            super().load_state_dict(*args, **kwargs)
            self.likelihood.likelihoods = nn.ModuleList(model.likelihood for model in self.models)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model._changing())
            yield

    def _change_each(self, change: Callable[[int, Any], object]) -> Self:
        with self._changing():
            for i, model in enumerate(self.models):
                change(i, model)
        return self

    def _by_output(
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike | None, row_arguments: dict[str, Any]
    ) -> list[tuple[Any, Any, dict[str, Any]]]:
        observers = [model._state.prior.observer for model in self.models]
        return _split(Y, noise, row_arguments, [getattr(o, "likelihood", None) for o in observers])


def _split(
    Y: ArrayLike, noise: ArrayLike | None, row_arguments: dict[str, Any], likelihoods: list[Any]
) -> list[tuple[Any, Any, dict[str, Any]]]:
    """The targets, noise and per-row keywords of each output."""
    count, y = len(likelihoods), as_tensor(Y, "Y", None)
    y = y.view(-1, count) if y.shape in ((count,), (0,)) else y
    variances = None if noise is None else as_tensor(noise, "the noise", None)
    for name, values in (("Y", y), ("the noise", variances)):
        if (
            values is not None
            and values.shape[-1:] != (count,)
            and (name == "Y" or values.numel() > 1)
        ):
            raise ValueError(
                f"Expected {name} to have {count} columns, one per output, but got shape "
                f"{tuple(values.shape)}. Use NaN for an output that was not observed."
            )
    if variances is not None:
        variances = torch.atleast_2d(variances)
        variances = variances.expand(*variances.shape[:-1], count)
    own = [
        {k: v for k, v in row_arguments.items() if k in getattr(m, "row_arguments", ())}
        for m in likelihoods
    ]
    if unknown := sorted(
        set(row_arguments) - {"propagate_grads"} - {k for keys in own for k in keys}
    ):
        raise TypeError(
            f"Expected keywords that some output's likelihood takes, but got {unknown}."
        )
    return [
        (y[..., i : i + 1], None if variances is None else variances[..., i : i + 1], own[i])
        for i in range(count)
    ]


def build(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> IndependentOutputs | None:
    """The model for these constructor arguments, if their targets have several columns."""
    given = inspect.signature(cls.__init__).bind_partial(None, *args, **kwargs).arguments  # type: ignore[misc]
    targets = given.get("train_Y")
    shape = getattr(targets, "shape", None) or np.array(targets, dtype=object).shape
    if len(shape) != 2 or shape[1] < 2 or isinstance(given.get("likelihood"), PairwiseLikelihood):
        return None
    count, row_arguments = shape[1], given.pop("row_arguments", {})
    modules = [
        {name: for_output(given[name], i, count) for name in _MODULES if name in given}
        for i in range(count)
    ]
    columns = _split(
        targets, given.get("train_Yvar"), row_arguments, [m.get("likelihood") for m in modules]
    )
    shared = {name: value for name, value in given.items() if name != "self"}
    return IndependentOutputs(
        *(
            cls(**{**shared, **own, "train_Y": y, "train_Yvar": noise}, **more)
            for own, (y, noise, more) in zip(modules, columns, strict=True)
        )
    )


def for_output(module: Any, i: int, count: int) -> Any:
    """One output's own module: its entry in a list, its slice of a batched module, or a copy."""
    if isinstance(module, list | tuple):
        if len(module) != count:
            raise ValueError(
                f"Expected a module for each of {count} outputs, but got {len(module)}."
            )
        return (
            module[i]
            if all(other is not module[i] for other in module[:i])
            else deepcopy(module[i])
        )
    if not isinstance(module, nn.Module):
        return module
    if isinstance(module, OutcomeTransform):
        module = deepcopy(module)
        if isinstance(module, Log | Power | Bilog) and module._outputs is not None:
            applies, module._outputs = i in [j % count for j in module._outputs], None
            return module if applies else None
        return module.subset_output([i])
    if isinstance(module, MultitaskGaussianLikelihood) and not module.rank:
        likelihood, shared = default_likelihood(), module.noise if module.has_global_noise else 0.0
        own = module.task_noises[i] if module.has_task_noise else 0.0
        likelihood.noise = torch.as_tensor(shared + own).item()
        return likelihood.requires_grad_(any(p.requires_grad for p in module.parameters()))
    module = deepcopy(module)
    for part in module.modules():
        batch = getattr(part, "_batch_shape", getattr(part, "batch_shape", ()))
        if isinstance(part, FixedGaussianNoise) and part.noise.dim() == 2:
            part.noise = part.noise[i]
        elif isinstance(part, HomoskedasticNoise) and part.raw_noise.dim() == 2:
            part.raw_noise.data = part.raw_noise.data[i]
        elif batch == (count,) and not isinstance(part, Prior):
            for parameter in part.parameters(recurse=False):
                parameter.data = parameter.data[i]
            part.batch_shape = torch.Size()
    return module


def absorb_batches(model: Any, batches: Iterable[Sequence[ArrayLike]], progress: bool) -> None:
    """Update a model with each batch, showing progress if that takes long."""
    try:
        total = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over an endless or unsized data set
        total = None
    with Progress("Absorbing", progress) as report:
        for i, batch in enumerate(batches):
            model.update(*batch)
            report(None, total and (i + 1) / total)


def standard_normal_draws(sampler: MCSampler, x: Tensor, num_outputs: int = 1) -> Tensor:
    """The `S x q x m` draws that a normal sampler uses for a posterior at `... x q x d` points."""
    size, shape = x.shape[-2], (*sampler.sample_shape, *[1] * (x.dim() - 2), x.shape[-2])
    if not size:
        return x.new_empty(sampler.sample_shape.numel(), 0, num_outputs)
    shape = shape if num_outputs == 1 else (*shape, num_outputs)
    if sampler.base_samples is None or sampler.base_samples.shape != shape:
        zeros = x.new_zeros(shape[1:])
        identity = DiagLinearOperator(x.new_ones(*shape[1 : x.dim() - 1], size * num_outputs))
        kind = MultivariateNormal if num_outputs == 1 else MultitaskMultivariateNormal
        sampler(GPyTorchPosterior(kind(zeros, identity)))
    return sampler.base_samples.to(x).view(shape[0], size, num_outputs)


class _FixedDraws(MCSampler):
    def __init__(self, draws: Tensor, batch_dims: int) -> None:
        super().__init__(draws.shape[:1], seed=0)
        self.draws = draws.view(len(draws), *[1] * batch_dims, -1)

    def forward(self, posterior: Posterior) -> Tensor:
        draws = self.draws.to(posterior.dtype).expand(
            self.sample_shape + posterior.base_sample_shape
        )
        return posterior.rsample_from_base_samples(self.sample_shape, draws)
