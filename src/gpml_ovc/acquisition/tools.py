"""What the closed-form acquisitions share."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling.normal import NormalMCSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..models.conversion import obstacle
from ..models.online_gp import OnlineVariationalGP
from ..models.state import State
from ..ovc.snapshot import Snapshot


class Mirror:
    """Stands an `OnlineVariationalGP` in for a stock model, and keeps it up to date."""

    def __init__(self, model: Model) -> None:
        self.source, self.convertible = model, obstacle(model) is None
        self._seen: tuple[Snapshot, list[Any]] | None = None

    def current(self) -> Model:
        """The model to compute with."""
        if not self.convertible:
            return self.source
        self._seen = Snapshot(self.source), self._data()
        return OnlineVariationalGP.from_model(self.source)

    def refresh(self, acquisition: AcquisitionFunction) -> None:
        """Replace the acquisition's model if the source has changed."""
        if self._seen is not None:
            snapshot, data = self._seen
            same_data = all(a is b for a, b in zip(data, self._data(), strict=True))
            if not (same_data and snapshot.matches(self.source)):
                acquisition.model = self.current()

    @staticmethod
    def state(model: Model) -> State | None:
        return model._current() if isinstance(model, OnlineVariationalGP) else None

    def _data(self) -> list[Any]:
        inner = getattr(self.source, "model", self.source)
        exact_rows = getattr(getattr(inner, "variational_strategy", None), "_exact_rows", None)
        return [inner.train_inputs, getattr(inner, "train_targets", None), exact_rows]


def standard_normal_draws(sampler: NormalMCSampler, x: Tensor) -> Tensor:
    """The `S x q` base samples that this sampler gives any posterior at `... x q x d` points."""
    shape = (*sampler.sample_shape, *[1] * (x.dim() - 2), x.shape[-2])
    if not x.shape[-2]:
        return x.new_empty(sampler.sample_shape.numel(), 0)
    if sampler.base_samples is None or sampler.base_samples.shape != shape:
        ones = x.new_ones(shape[1:])
        sampler(
            GPyTorchPosterior(MultivariateNormal(torch.zeros_like(ones), DiagLinearOperator(ones)))
        )
    return sampler.base_samples.to(x).view(shape[0], shape[-1])
