"""Several independent outputs as one model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Self

import gpytorch
import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import ModelListGP
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior, PosteriorList
from botorch.sampling import ListSampler, MCSampler
from gpytorch.likelihoods import LikelihoodList
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..likelihoods import PairwiseLikelihood
from ..ovc.arrays import ArrayLike, as_tensor, by_name, column_names
from ..ovc.predictive import IndependentNormals
from ..progress import Progress
from .construction import Arguments
from .draws import FixedDraws, standard_normal_draws
from .slicing import for_output


class IndependentOutputs(ModelListGP):
    """One `OnlineVariationalGP` per output, in `models`, each with its own inducing points.

    Targets are `... x n x m`, with NaN wherever an output was not observed.
    """

    def __init__(self, *models: Model) -> None:
        # Not the base's constructor: reading each likelihood would make fantasies copy modules.
        gpytorch.Module.__init__(self)
        self.models: Any = nn.ModuleList(models)

    @property
    def likelihood(self) -> LikelihoodList:
        return LikelihoodList(*(model.likelihood for model in self.models))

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
        if isinstance(X, list) and isinstance(X[0], Tensor):  # ModelListGP's inputs per output
            return super().condition_on_observations(
                X, Y, **({} if noise is None else {"noise": noise})
            )
        arguments = zip(self.models, self._by_output(X, Y, noise, row_arguments), strict=True)
        return type(self)(
            *(m.condition_on_observations(X, y, s, **more) for m, (y, s, more) in arguments)
        )

    def fantasize(self, X: ArrayLike, sampler: MCSampler, *args: Any, **kwargs: Any) -> Self:
        X = X if isinstance(X, Tensor) else self.models[0]._as_inputs(X)
        # A plain list would give every output the same draws, as if they were perfectly correlated.
        if not isinstance(sampler, ListSampler) and X.shape[-2]:
            batch = torch.broadcast_shapes(X.shape[:-2], self.batch_shape)
            draws = standard_normal_draws(
                sampler, X.new_empty(*batch, X.shape[-2], 0), self.num_outputs
            )
            sampler = ListSampler(*(FixedDraws(z, len(batch)) for z in draws.unbind(-1)))
        return super().fantasize(X, sampler, *args, **kwargs)

    def posterior(
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        x = X if isinstance(X, Tensor) else self.models[0]._as_inputs(X)
        chosen = range(self.num_outputs) if output_indices is None else output_indices
        noises: Sequence[Any] = [observation_noise] * len(chosen)
        if not isinstance(observation_noise, bool):
            table = torch.atleast_2d(as_tensor(observation_noise, "observation_noise", x.device))
            noises = _noise_columns(table, chosen, self.num_outputs)
        parts = [
            self.models[i].posterior(x, observation_noise=noise)
            for i, noise in zip(chosen, noises, strict=True)
        ]
        if len(parts) == 1:
            (posterior,) = parts
        elif all(type(part) is GPyTorchPosterior for part in parts):  # none is warped
            posterior = GPyTorchPosterior(IndependentNormals.of([p.distribution for p in parts]))
        else:
            posterior = PosteriorList(*parts)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=x)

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
        names = tuple(model._target for model in self.models if model._target)
        Y, noise = (
            by_name(Y, names),
            by_name(noise, names * (set(column_names(noise)) == set(names))),
        )
        observers = [model._state.prior.observer for model in self.models]
        return _split(Y, noise, row_arguments, [getattr(o, "likelihood", None) for o in observers])


def _noise_columns(table: Tensor, chosen: Sequence[int], count: int) -> Sequence[Tensor]:
    """The chosen outputs' columns, from a table for all outputs, for those, or with one for any."""
    if table.shape[-1] not in (1, len(chosen), count):
        raise ValueError(
            f"Expected observation_noise to have {count} columns, one per output, but got shape "
            f"{tuple(table.shape)}."
        )
    table = table[..., list(chosen)] if table.shape[-1] == count else table
    return table.expand(*table.shape[:-1], len(chosen)).split(1, dim=-1)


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


_signature = cache(inspect.signature)


def build(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> IndependentOutputs | None:
    """The model for these constructor arguments, if their targets have several columns."""
    given = _signature(cls.__init__).bind_partial(None, *args, **kwargs).arguments  # type: ignore[misc]
    targets = given.get("train_Y")
    shape = getattr(targets, "shape", None) or np.array(targets, dtype=object).shape
    if len(shape) != 2 or shape[1] < 2 or isinstance(given.get("likelihood"), PairwiseLikelihood):
        return None
    count, row_arguments = shape[1], given.pop("row_arguments", {})
    modules = [
        {name: for_output(given[name], i, count) for name in Arguments._fields if name in given}
        for i in range(count)
    ]
    columns = _split(
        targets, given.get("train_Yvar"), row_arguments, [m.get("likelihood") for m in modules]
    )
    shared = {name: value for name, value in given.items() if name != "self"}
    models = [
        cls(**{**shared, **own, "train_Y": y, "train_Yvar": noise}, **more)
        for own, (y, noise, more) in zip(modules, columns, strict=True)
    ]
    for model, name in zip(models, column_names(targets), strict=False):
        model._target = name
    return IndependentOutputs(*models)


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
