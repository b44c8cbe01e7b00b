"""Posterior function draws, plugged into BoTorch's `draw_matheron_paths`."""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from botorch.exceptions.errors import UnsupportedError
from botorch.models import ModelListGP
from botorch.sampling.pathwise.paths import GeneralizedLinearPath, SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths, MatheronPath
from botorch.sampling.pathwise.prior_samplers import (
    DrawKernelFeaturePaths,
    _draw_kernel_feature_paths_fallback,
)
from botorch.sampling.pathwise.utils import GetTrainInputs
from torch import Tensor

from ..ovc.linalg import chunk_size, dot, unwhiten_dual, whiten
from ..ovc.process import Process
from . import outcomes
from .module_prior import ModulePrior

if TYPE_CHECKING:
    from .online_gp import OnlineVariationalGP


def _in_chunks(function: Callable[[Tensor], Tensor], features: Tensor, width: int) -> Tensor:
    """A function of each point that makes `width` numbers for it, a few points at a time."""
    step = max(chunk_size(features) // (4 * width * max(features.shape[:-2].numel(), 1)), 16)
    return torch.cat([function(part) for part in features.split(step, dim=-2)], dim=-1)


class _Paths(SamplePath):
    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Nothing to do: our models are not ensembles."""


class _PriorPaths(_Paths):
    """Draws of f - μ from random features, in the units of the GP, given raw inputs."""

    def __init__(self, prior: ModulePrior, centred: GeneralizedLinearPath) -> None:
        super().__init__()
        self.prior, self.centred = prior, centred

    def at_features(self, features: Tensor) -> Tensor:
        # Its own `forward` would copy the random features once for each draw.
        weights = self.prior.scale * self.centred.weight
        return _in_chunks(lambda part: dot(self.centred.feature_map(part), weights), features, 1024)

    def forward(self, x: Tensor) -> Tensor:
        points = self.prior.embed_query(x.to(torch.float64))
        return points.mean + self.at_features(points.features)


class _UpdatePaths(_Paths):
    """Σ_j s_j(x) w_j, with weights that turn prior draws into posterior draws (Matheron's rule)."""

    def __init__(self, process: Process, paths: _PriorPaths) -> None:
        super().__init__()
        self.process, self.prior = process, paths.prior
        self.weights: list[Tensor] = []
        for stage in process.chain:
            draw = paths.at_features(stage.anchors)
            earlier = Process(process.prior, process.stages[: len(self.weights)])
            fresh = torch.randn_like(draw)
            if stage.noise is None:  # w = L⁻ᵀ (v - L⁻¹ (f(Z) - μ)), with v ~ q(v)
                assert stage.root is not None
                change = fresh @ stage.root.mT - whiten(draw, stage.lower)
            else:  # w = Ω (y - f(X) - ε), where f is the draw as corrected so far
                crosses = earlier.crosses(stage.anchors)
                for cross, weights, done in zip(crosses, self.weights, earlier.stages, strict=True):
                    draw = draw + dot(cross, weights - done.weights)
                change = -whiten(draw + fresh * stage.noise.sqrt(), stage.lower)
            self.weights.append(stage.weights + unwhiten_dual(change, stage.lower))

    def forward(self, x: Tensor) -> Tensor:
        features = self.prior.embed_query(x.to(torch.float64)).features
        if not self.weights:
            return features.new_zeros(())

        def at(part: Tensor) -> Tensor:
            return reduce(torch.add, map(dot, self.process.crosses(part), self.weights))

        return _in_chunks(at, features, self.weights[0].shape[-1])


class _Unwarp(torch.nn.Module):
    def __init__(self, prior: ModulePrior, like: Tensor) -> None:
        super().__init__()
        self.prior, self.like = prior, like

    def forward(self, values: Tensor) -> Tensor:
        return outcomes.unwarp(self.prior.warps, None, values).to(self.like)


def _draw_prior(model: "OnlineVariationalGP", **kwargs: Any) -> SamplePath:
    state = model._current()
    prior = state.prior
    width = prior.embed(
        state.basis.inputs.new_ones(1, state.basis.inputs.shape[-1])
    ).features.shape[-1]
    centred = _draw_kernel_feature_paths_fallback(width, None, prior.modules.covar_module, **kwargs)
    paths = _PriorPaths(prior, centred)
    paths.output_transform = _Unwarp(prior, model._like)
    return paths


def _draw_posterior(
    model: "OnlineVariationalGP",
    *,
    sample_shape: torch.Size,
    prior_sampler: Callable[..., _PriorPaths],
    update_strategy: object,
) -> MatheronPath:
    if model.batch_shape:
        raise UnsupportedError(
            f"Expected one model to draw paths from, but got a batch of {tuple(model.batch_shape)} "
            "fantasies. Draw from the parent model, or sample `posterior` instead."
        )
    paths = prior_sampler(model=model, sample_shape=sample_shape)
    unwarp, paths.output_transform = paths.output_transform, None
    return MatheronPath(
        paths, _UpdatePaths(model._current().process, paths), output_transform=unwarp
    )


def _train_inputs(model: "OnlineVariationalGP", transformed: bool = False) -> tuple[Tensor]:
    (x,) = model.train_inputs
    return (model._current().prior.embed(x.to(torch.float64)).features.to(x) if transformed else x,)


def register(cls: type, several: type) -> None:
    """Route BoTorch's pathwise sampling of `cls` here. Its own would miss the exact rows.

    `several` passes for a subclass of `cls`, but is a list of them.
    """
    for dispatcher, function in (
        (DrawKernelFeaturePaths, _draw_prior),
        (DrawMatheronPaths, _draw_posterior),
        (GetTrainInputs, _train_inputs),
    ):
        dispatcher.register(several)(dispatcher.dispatch(ModelListGP))
        dispatcher.register(cls)(function)
