"""What the closed-form acquisitions share."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models import ModelListGP
from botorch.models.model import Model
from botorch.sampling import ListSampler, MCSampler
from botorch.sampling.normal import NormalMCSampler
from torch import Tensor

from ..models import conversion
from ..models.draws import standard_normal_draws
from ..models.online_gp import OnlineVariationalGP
from ..models.outputs import IndependentOutputs
from ..models.predicting import Predictor
from ..models.state import State
from ..ovc.linalg import chunk_size
from ..ovc.snapshot import Snapshot


class Mirror:
    """Stands `OnlineVariationalGP`s in for stock models, and keeps them up to date."""

    def __init__(self, model: Model) -> None:
        self.source = model
        self._stock = [m for m in _listed(model) if not isinstance(m, Predictor)]
        singles = (single for m in self._stock for single in conversion.members(m))
        if any(conversion.obstacle(single) for single in singles):
            self._stock, self.convertible = [], False
        else:
            self.convertible = True
        self._seen: list[tuple[Snapshot, list[Any]]] = []

    def current(self) -> Model:
        """The model to compute with."""
        if not self.convertible or isinstance(self.source, OnlineVariationalGP):
            return self.source
        self._seen = [(Snapshot(model), _data(model)) for model in self._stock]
        ours = (
            m if isinstance(m, Predictor) else OnlineVariationalGP.from_model(m)
            for m in _listed(self.source)
        )
        singles = [single for model in ours for single in _listed(model)]
        return singles[0] if len(singles) == 1 else IndependentOutputs(*singles)

    def refresh(self, acquisition: AcquisitionFunction) -> None:
        """Replace the acquisition's model if the source has changed."""
        for model, (snapshot, data) in zip(self._stock, self._seen, strict=True):
            same_data = all(a is b for a, b in zip(data, _data(model), strict=True))
            if not (same_data and snapshot.matches(model)):
                acquisition.model = self.current()
                return


def _listed(model: Model) -> list[Model]:
    return list(model.models) if isinstance(model, ModelListGP) else [model]


def _data(model: Model) -> list[Any]:
    inner = getattr(model, "model", model)
    exact_rows = getattr(getattr(inner, "variational_strategy", None), "_exact_rows", None)
    return [inner.train_inputs, getattr(inner, "train_targets", None), exact_rows]


def plain_states(model: Model) -> list[State] | None:
    """The state of each output, if all are ours, unbatched and Gaussian in the user's units."""
    models = _listed(model)
    if not all(isinstance(member, Predictor) for member in models):
        return None
    states = [member._current() for member in models]
    return None if any(state.prior.warps or state.batch_shape for state in states) else states


def as_inputs_of(model: Model, X: Any) -> Tensor:
    return _listed(model)[0]._as_inputs(X)


def as_pending(model: Model, X: Any) -> Tensor | None:
    """Pending points as BoTorch wants them."""
    return X if X is None or isinstance(X, Tensor) else as_inputs_of(model, X)


def known_inputs(model: Model) -> Tensor:
    """The `train_inputs` of all outputs."""
    return torch.cat([member.train_inputs[0] for member in _listed(model)])


def categorical_columns(model: Model) -> tuple[int, ...]:
    return getattr(_listed(model)[0], "cat_dims", ())


def column_names_of(model: Model) -> tuple[str, ...]:
    return getattr(_listed(model)[0], "_columns", ())


def in_batches(function: Callable[[Tensor], Tensor], X: Tensor, entries: int) -> Tensor:
    """`function` on as many of the batches X at a time as fit, if each takes up `entries` numbers.

    With gradients all go at once, since the graph would keep every part's tensors anyway.
    """
    size = max(2 * chunk_size(X) // max(entries, 1), 1)
    if size >= len(X) or (X.requires_grad and torch.is_grad_enabled()):
        return function(X)
    return torch.cat([function(part) for part in X.split(size)])


def is_normal(sampler: MCSampler) -> bool:
    samplers = sampler.samplers if isinstance(sampler, ListSampler) else [sampler]
    return all(isinstance(each, NormalMCSampler) for each in samplers)


def draws_by_output(sampler: MCSampler, rows: list[Tensor]) -> list[Tensor]:
    """Independent `S x q_i` standard normal draws for each output's `... x q_i x d` rows."""
    if isinstance(sampler, ListSampler):
        pairs = zip(sampler.samplers, rows, strict=True)
        return [standard_normal_draws(each, x)[..., 0] for each, x in pairs]
    draws = standard_normal_draws(sampler, max(rows, key=lambda x: x.shape[-2]), len(rows))
    return [z[:, : x.shape[-2]] for z, x in zip(draws.unbind(-1), rows, strict=True)]
