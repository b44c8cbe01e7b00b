"""What leaves the model unchanged: predicting, conditioning, and BoTorch's contract."""

from dataclasses import replace
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.utils import fantasize as fantasizing
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import GP
from torch import Tensor

from ..ovc.arrays import ArrayLike, as_column, as_inputs, as_noise, by_name
from ..ovc.linalg import dot, whiten
from ..ovc.observer import two_point
from ..ovc.predictive import PredictiveNormal
from ..ovc.rows import Rows, as_rows, observed
from . import observations, outcomes
from .base import StatefulModule
from .objectives import log_predictive
from .state import State


class Predictor(StatefulModule, GPyTorchModel, GP, FantasizeMixin):
    """See `OnlineVariationalGP`."""

    _num_outputs = 1

    def posterior(
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior of f at `... x q x d` inputs; batches broadcast with the model's.

        A tensor for `observation_noise` holds `... x q x 1` variances which, as everywhere in
        BoTorch, are in the units that the outcome transform produces. Under a non-Gaussian
        likelihood, True adds the noise of the Gaussian site that stands for a future observation.
        """
        # With a tensor of noise, a `ModelListGP` passes on its own number for this output.
        indices = output_indices if isinstance(observation_noise, bool) else None
        if indices is not None and list(indices) not in ([0], [-1]):
            raise ValueError(f"Expected output_indices of [0], but got {output_indices}.")
        state = self._current()
        points = state.prior.embed_query(self._as_inputs(X))
        prediction, noise = state.process.query(points), None
        if observation_noise is True:
            noise = state.future_noise(prediction)
        elif observation_noise is not False:
            noise = self._raw_noise(state, points.features, observation_noise)
        if noise is not None:
            noise = state.prior.noise(Rows(points.features, noise, noise))
        dtype = self._result_dtype(X)
        posterior = GPyTorchPosterior(
            PredictiveNormal.of(prediction, dtype, noise, state.batch_shape)
        )
        for transform in reversed(state.prior.warps):
            posterior = transform.untransform_posterior(posterior, X=points.features)
        if posterior_transform is not None:
            posterior = posterior_transform(posterior=posterior, X=points.features.to(dtype))
        return posterior

    def forward(self, X: ArrayLike) -> MultivariateNormal:
        """The latent posterior as a GPyTorch distribution, in the user's units unless warped."""
        if self.training and torch.is_grad_enabled():
            raise RuntimeError(
                "Expected eval mode: predictions carry no gradients to the hyperparameters, so a "
                "training loop would learn nothing. Call fit() to train, or eval() to predict."
            )
        state = self._current()
        prediction = state.process.query(state.prior.embed_query(self._as_inputs(X)))
        normal = PredictiveNormal.of(prediction, self._result_dtype(X), None, state.batch_shape)
        normal.likelihood_unit = state.prior.noise_unit
        return normal

    def predict(self, X: ArrayLike, **row_arguments: ArrayLike) -> Tensor:
        """The expected target, `... x n x 1`: a probability, a rate or a value.

        For a binomial it is the probability of one success, unless `trials` is given. For pairwise
        comparisons, X is `... x 2 x d` and the result is the probability that the first item wins.
        """
        state, x = self._current(), self._as_inputs(X)
        observer = state.prior.observer
        if observer is None and row_arguments:
            raise TypeError(f"Expected no per-row keywords, but got {sorted(row_arguments)}.")
        if observer is None or state.prior.warps:
            return self.posterior(
                X, observation_noise=observer is None and bool(state.prior.warps)
            ).mean
        if state.prior.is_pairwise:
            if x.shape[-2] != 2:
                raise ValueError(
                    f"Expected X of shape ... x 2 x d, the pairs to compare, but got "
                    f"{tuple(x.shape)}. For utilities, use posterior."
                )
            x = observations.read(state.prior, x, [[0, 1]], None, {}).x
        observer.require_known(row_arguments)
        prediction = state.process.query(state.prior.embed(x))
        given = {**observer.arguments, "trials": 1, **row_arguments}
        columns = [as_column(given[name], name, x, broadcast=True) for name in observer.arguments]
        arguments = (
            torch.stack(torch.broadcast_tensors(*columns), dim=-1) if columns else x.new_empty(0)
        )
        mean = observer.expectation(prediction.mean(), prediction.variance(), arguments)
        return mean.unsqueeze(-1).to(self._result_dtype(X))

    def log_predictive(
        self, X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike | None = None, **row_arguments: ArrayLike
    ) -> Tensor:
        """The log density or probability of each target alone, `... x n`, in `Y`'s units."""
        state, x = self._current(), self._as_inputs(X)
        rows = observations.read(state.prior, x, Y, Yvar, row_arguments)
        if Yvar is None:
            rows = replace(rows, noise=torch.full_like(rows.noise, state.usual_noise()))
        score = log_predictive(state, rows)
        if state.prior.warps:
            score = score + outcomes.log_slope(
                state.prior.warps, as_rows(x, Y, None, ("Y", "Yvar"))
            )
        return score.to(self._result_dtype(X))

    def condition_on_observations(
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike | None = None, **row_arguments: Any
    ) -> Self:
        """A new model, conditioned on observations and differentiable in them.

        Args:
            X: `b x q x d` inputs.
            Y: `S x b x q x 1` targets. The batch dimensions are optional.
            noise: `b x q x 1` variances, in the units that the outcome transform produces. With
                them, Y is a Gaussian observation of f under any likelihood.
            row_arguments: Per-row keywords of the likelihood, such as `trials`.
        """
        state, x = self._current(), self._as_inputs(X)
        row_arguments.pop("propagate_grads", None)
        if noise is None:
            rows = observations.read(state.prior, x, Y, None, row_arguments)
            return self._conditioned(
                state, replace(rows, noise=torch.full_like(rows.noise, state.usual_noise()))
            )
        rows = as_rows(x, Y, noise, ("Y", "noise"))
        y = outcomes.warp(state.prior.warps, replace(rows, noise=rows.noise * torch.nan)).y
        return self._conditioned(
            state, replace(rows, y=y, noise=rows.noise * state.prior.noise_unit)
        )

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None
    ) -> Self:
        """What `ModelListGP` calls: as for an `ExactGP`, targets and noise arrive transformed."""
        state, x = self._current(), self._as_inputs(inputs)
        y = state.prior.offset + state.prior.scale * as_column(targets, "targets", x, flat=True)
        y = outcomes.unwarp(state.prior.warps, x, y).unsqueeze(-1)
        return self.condition_on_observations(
            x, y, None if noise is None else as_noise(noise, "noise", x, flat=True).unsqueeze(-1)
        )

    def _conditioned(self, state: State, rows: Rows) -> Self:
        return self._branch(state.condition(observed(rows)))

    def fantasize(
        self, X: ArrayLike, sampler: MCSampler, observation_noise: Tensor | None = None, **_: Any
    ) -> Self:
        """A batch of `S x b` models, each conditioned on one draw of the observations at `X`.

        Under another likelihood the draws are Gaussian sites, as precise as an observation is
        expected to be. Under a pairwise one, they stand for all comparisons among `X`.
        """
        state, x = self._current(), self._as_inputs(X)
        given = None if observation_noise is None else self._raw_noise(state, x, observation_noise)
        if not x.shape[-2]:
            batch = torch.broadcast_shapes(x.shape[:-2], state.batch_shape)
            y = x.new_empty(*sampler.sample_shape, *batch, 0)
            return self._branch(state.condition(Rows(x, y, x.new_empty(0))))
        prediction, rows = state.anticipate(x, given)
        noise = state.prior.noise(rows)
        normal = PredictiveNormal.of(prediction, torch.float64, noise, state.batch_shape)
        y = sampler(GPyTorchPosterior(normal)).squeeze(-1)
        if state.prior.has_labels and given is None:
            mean, lower = prediction.mean(), prediction.noisy_root(noise)[0]
            draws = (
                whiten((y - mean).unsqueeze(-2), lower)
                .squeeze(-2)
                .flatten(0, len(sampler.sample_shape) - 1)
            )
            y = mean + dot(lower, two_point(draws, mean, prediction.variance()).view_as(y))
        # The prediction's stages may be merged, and an unbatched model's paths need them apart.
        process = prediction.observe(y, noise) if y.dim() > 1 else None
        return self._branch(state.condition(replace(rows, y=y), process))

    @property
    def batch_shape(self) -> torch.Size:
        """Empty, unless the model was conditioned on batches of rows or on fantasies."""
        return self._state.batch_shape

    @property
    def model(self) -> Self:
        """The model itself, for code that unwraps a `SingleTaskVariationalGP`."""
        return self

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The inducing points and the exact rows' inputs: bounded, unlike the data."""
        state = self._current()
        parts = [
            rows.unpaired(self._like.shape[-1]).x
            for rows in (state.stream.recent, *state.conditioned)
        ]
        parts = parts if state.stream.blank else [state.basis.inputs, *parts]
        x = torch.cat([x.expand(*self.batch_shape, -1, -1) for x in parts], dim=-2)
        # Items recur across comparisons.
        return (
            (x.unique(dim=0) if state.prior.is_pairwise and x.dim() == 2 and len(x) else x).to(
                self._like
            ),
        )

    @property
    def train_targets(self) -> Tensor:
        """Raw values at `train_inputs`: the Gaussian exact rows' own, or else the mean of f."""
        state, batch, (x,) = self._current(), self.batch_shape, self.train_inputs
        if state.prior.observer is not None:
            return self.posterior(x).mean.squeeze(-1)
        parts = [rows.y for rows in (state.stream.recent, *state.conditioned)]
        parts = parts if state.stream.blank else [state.stream.summary.values(), *parts]
        y = torch.cat([y.expand(*batch, -1) for y in parts], dim=-1)
        return outcomes.unwarp(state.prior.warps, x, y).to(self._like)

    @property
    def datapoints(self) -> Tensor:
        """`train_inputs[0]`, under the name that BoTorch's preference acquisitions read."""
        return self.train_inputs[0]

    def transform_inputs(self, X: Tensor, input_transform: torch.nn.Module | None = None) -> Tensor:
        # Joint entropy search transforms inputs, under this flag, and then conditions on them as
        # if they were raw. Leaving them raw is what makes it right.
        return X if fantasizing.on() else super().transform_inputs(X, input_transform)

    def _set_transformed_inputs(self) -> None:
        """Nothing to do: our data stay raw in every mode."""

    def _as_inputs(self, X: ArrayLike) -> Tensor:
        return as_inputs(by_name(X, self._columns), "X", self._like.shape[-1], self._like.device)

    def _result_dtype(self, X: ArrayLike) -> torch.dtype:
        return X.dtype if isinstance(X, Tensor) and X.is_floating_point() else self._like.dtype

    @staticmethod
    def _raw_noise(state: State, x: Tensor, noise: ArrayLike) -> Tensor:
        return as_noise(noise, "observation_noise", x) * state.prior.noise_unit
