"""The BoTorch model."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform, Standardize
from botorch.models.utils import fantasize as fantasizing
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler
from botorch.utils.transforms import normalize_indices
from botorch.utils.types import DEFAULT
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor

from ..ovc.pivoting import MARGIN
from ..ovc.predictive import PredictiveNormal
from ..ovc.rows import ArrayLike, Rows, as_inputs, as_noise, as_rows, observed, require_unbatched
from ..ovc.snapshot import Snapshot, detached
from ..ovc.stream import NUM_RECENT, PivotWeights, Policy
from ..progress import Progress
from . import conversion, defaults, fitting, outcomes, paths, storage
from .base import Settings, StatefulModule
from .memory import MEMORY_SIZE
from .module_prior import ModulePrior, Modules, split_outcome_transform
from .state import State

DEFAULT_BUDGET = 256
SETTLED_ROWS = 32
"""A model that started empty rescales its defaults to the data until it has this many rows."""


class OnlineVariationalGP(StatefulModule, GPyTorchModel, GP, FantasizeMixin):
    """A sparse GP that absorbs new data in closed form, at a cost that does not grow.

    While the data fit the budget of inducing points it is the exact GP. Inputs, targets and
    predictions are in the user's units. A NaN target means "not observed", and is skipped.

    Args:
        train_X: `n x d` inputs. There may be no rows.
        train_Y: `n x 1` or `n` targets.
        train_Yvar: Their noise variances, if known.
        likelihood: By default Gaussian, with learnt noise unless `train_Yvar` is given.
        covar_module: By default a scaled Matérn-5/2 kernel whose priors follow the data's scale.
        mean_module: By default a constant.
        inducing_points: A budget, or `M x d` starting locations whose count is the budget.
        outcome_transform: By default `Standardize`.
        input_transform: Any BoTorch input transform. The default kernel needs none.
        move_inducing_points: Whether `update` may replace inducing points.
        cat_dims: Columns that hold categories, for the default kernel.
        pivot_margin: The factor by which a newcomer must beat an incumbent inducing point.
        num_recent: How many of the newest rows stay exact while the points may move.
        pivot_weights: Maps candidates and estimates of f there to weights on their variances.
        pivot_by_usage: Whether a point's variance counts for as many rows as depend on it.
        memory_size: The most raw rows that `update` keeps for later refits.
    """

    _num_outputs = 1

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        inducing_points: int | ArrayLike | None = None,
        outcome_transform: OutcomeTransform | None = DEFAULT,
        input_transform: InputTransform | None = None,
        move_inducing_points: bool = True,
        cat_dims: Sequence[int] | None = None,
        *,
        pivot_margin: float = MARGIN,
        num_recent: int = NUM_RECENT,
        pivot_weights: PivotWeights | None = None,
        pivot_by_usage: bool = True,
        memory_size: int = MEMORY_SIZE,
    ) -> None:
        super().__init__()
        x = as_inputs(train_X, "train_X", None, None)
        rows = as_rows(x, train_Y, train_Yvar, ("train_Y", "train_Yvar"))
        require_unbatched(rows, type(self).__name__)
        is_single = isinstance(train_X, Tensor) and train_X.dtype == torch.float32
        self._like = x.new_empty(0, dtype=torch.float32 if is_single else torch.float64)

        locations = x.new_empty(0, x.shape[-1])
        if inducing_points is None or isinstance(inducing_points, Integral):
            budget = DEFAULT_BUDGET if inducing_points is None else int(inducing_points)
        else:
            locations = self._as_locations(inducing_points, x.shape[-1])
            budget = len(locations)
        if memory_size < 0:
            raise ValueError(f"Expected a non-negative memory_size, but got {memory_size}.")
        policy = Policy(
            budget, move_inducing_points, pivot_margin, num_recent, pivot_weights, pivot_by_usage
        )
        pinned = bool(len(locations)) and not move_inducing_points

        given = {"mean_module": mean_module, "covar_module": covar_module, "likelihood": likelihood}
        self._default_modules = tuple(name for name, module in given.items() if module is None)
        if input_transform is not None:
            self.input_transform = input_transform
        if outcome_transform is not None:
            is_default = outcome_transform is DEFAULT
            self.outcome_transform = Standardize(m=1) if is_default else outcome_transform
        self.mean_module = ConstantMean() if mean_module is None else mean_module
        if covar_module is None:
            covar_module = self._default_kernel(x, cat_dims or [])
        self.covar_module = covar_module
        if likelihood is None and train_Yvar is None:
            likelihood = defaults.default_likelihood()
        elif likelihood is None:
            likelihood = FixedNoiseGaussianLikelihood(x.new_ones(len(x)))
        self.likelihood = likelihood
        for module in self.children():
            module.to(self._like)
        self._check_modules()

        standardize = split_outcome_transform(self)[1]
        is_preset = standardize is not None and bool(standardize._is_trained)
        is_scalable = bool(self._default_modules) or len(self._modules) > len(given)
        provisional = len(observed(rows)) < 2 and is_scalable and not is_preset
        self._settings = Settings(policy, memory_size, pinned, provisional)
        self.register_load_state_dict_post_hook(StatefulModule._after_load)
        self.eval()
        self._start(rows, locations, has_noise=train_Yvar is not None)

    def _default_kernel(self, x: Tensor, cat_dims: Sequence[int]) -> Kernel:
        if hasattr(self, "input_transform"):
            x = Modules({"transform": self.input_transform}).transform.preprocess_transform(x)
        return defaults.default_kernel(x.shape[-1], normalize_indices(list(cat_dims), x.shape[-1]))

    def _check_modules(self) -> None:
        if not isinstance(self.likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
            raise TypeError(
                "Expected a GaussianLikelihood or a FixedNoiseGaussianLikelihood, but got "
                f"{type(self.likelihood).__name__}."
            )
        if self.covar_module.batch_shape:
            raise ValueError(
                "Expected a kernel for one output, but its batch shape is "
                f"{tuple(self.covar_module.batch_shape)}. Use a ModelListGP for several."
            )

    @detached
    def _start(self, rows: Rows, locations: Tensor, has_noise: bool) -> None:
        # Some kernels, such as RFFKernel, make their buffers when first called.
        probe = self._freeze(nugget=0.0).embed(torch.cat([rows.x[:1], rows.x.new_ones(1, rows.x.shape[-1])])[:1])
        self.covar_module(probe.features.to(self._like)).to_dense()
        self._state = State.empty(self._freeze(nugget=0.0), locations)
        self._snapshot = Snapshot(self)
        if not len(rows):
            return
        if self._state.prior.needs_noise and not has_noise:
            noise = as_noise(self.likelihood.noise_covar.noise, "the likelihood's noise", rows.x)
            self._absorb_first(rows, None, transformed_noise=noise)
        else:
            self._absorb_first(rows, None)
        if self._state.prior.needs_noise and has_noise:
            noise = self._state.held_rows().noise / self._state.prior.noise_unit
            self.likelihood.noise_covar.noise = noise.to(self._like)
            self._restore(storage.pack(self._state), 0.0)

    def _absorb_first(
        self, rows: Rows, memory_size: int | None, transformed_noise: Tensor | None = None
    ) -> None:
        """Absorb rows, after scaling the transforms and default modules to all rows so far."""
        modules, old = Modules(self._modules), self._state.settled(self._settings.policy, None)
        rows = outcomes.warp(split_outcome_transform(modules)[0], rows, train=not old.tally.seen)
        known = old.held_rows() + observed(rows)
        if len(known) > 1 or (len(known) and self._settings.provisional):
            defaults.calibrate(modules, known.x, known.y, restart=self._default_modules)

        def absorb(prior: ModulePrior) -> State:
            noise = (
                rows.noise if transformed_noise is None else transformed_noise * prior.noise_unit
            )
            state = old.rebuilt(prior)
            return state.update(replace(rows, noise=noise), self._settings.policy, memory_size)

        self._adopt(modules, absorb)
        if len(known) >= SETTLED_ROWS:
            self._settings = replace(self._settings, provisional=False)

    @classmethod
    def from_model(cls, model: Model, **options: Any) -> Self:
        """A model with the same posterior as a `SingleTaskGP` or `SingleTaskVariationalGP`.

        The original is left alone. `options` are the constructor's: a smaller `inducing_points`
        compresses an exact GP.
        """
        return conversion.convert(cls, model, DEFAULT_BUDGET, options)

    @detached
    def fit(self, max_steps: int = 100, progress: bool = True) -> Self:
        """Learn the hyperparameters from the rows held, and absorb those rows afresh.

        The objective is the exact marginal likelihood while the model is exact, and the collapsed
        bound otherwise. Parameters with `requires_grad=False` stay as they are.

        Args:
            max_steps: The most L-BFGS iterations.
            progress: Whether to report on standard error once a fit has taken a few seconds.
        """
        settings = self._settings
        state = self._current().settled(settings.policy, None)
        rows = state.held_rows()
        if not len(rows):
            return self
        modules, points = Modules(self._modules), None
        defaults.calibrate(modules, rows.x, rows.y)
        with Progress("Fitting", progress) as report:
            problem = fitting.Problem(modules, rows, state.prior.unscaled_nugget, None, report)
            if state.stream.blank:
                fitting.fit_exact(problem, max_steps)
            else:
                # Archived rows know f only through the present inducing points.
                relocate = not settings.pinned and state.memory.archive is None
                problem.inducing_points = state.basis.inputs
                points = fitting.fit_sparse(problem, settings.policy, relocate, max_steps)
        self._adopt(modules, lambda prior: state.rebuilt(prior, points))
        self._settings = replace(settings, provisional=False)
        return self

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        """The hook through which `fit_gpytorch_mll` calls `fit`, whichever objective it got."""
        self.fit()
        return mll.eval()

    @detached
    def update(self, X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike | None = None) -> Self:
        """Absorb `n x d` inputs and their targets in place. `Yvar` is in the units of `Y`."""
        state = self._current()
        rows = as_rows(self._as_inputs(X), Y, Yvar, ("Y", "Yvar"))
        require_unbatched(rows, "update")
        if not len(rows):
            return self
        if Yvar is None and state.prior.needs_noise:
            raise ValueError(
                "Expected Yvar, as this model was built with known noise and learns none, but got "
                "None. Pass the noise variance of each row."
            )
        settings = self._settings
        if settings.provisional:
            self._absorb_first(rows, settings.memory_size)
        else:
            rows = outcomes.warp(state.prior.warps, rows)
            self._state = state.update(
                rows, settings.policy, settings.memory_size, Yvar is not None
            )
        return self

    def posterior(
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior at `... x q x d` inputs, whose batch broadcasts with the model's.

        A tensor for `observation_noise` holds `... x q x 1` variances which, as everywhere in
        BoTorch, are in the units that the outcome transform produces.
        """
        if output_indices is not None and list(output_indices) not in ([0], [-1]):
            raise ValueError(f"Expected output_indices of [0], but got {output_indices}.")
        state, x = self._current(), self._as_inputs(X)
        points = state.prior.embed_query(x)
        noise = None
        if observation_noise is not False and observation_noise is not None:
            given = None if observation_noise is True else observation_noise
            rows = self._unseen_rows(state, points.features, given, "observation_noise")
            noise = state.prior.noise(rows)
        dtype = self._result_dtype(X)
        normal = PredictiveNormal.of(state.process.at(points), dtype, noise, state.batch_shape)
        posterior = GPyTorchPosterior(normal)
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
        prediction = state.process.at(state.prior.embed_query(self._as_inputs(X)))
        normal = PredictiveNormal.of(prediction, self._result_dtype(X), None, state.batch_shape)
        normal.likelihood_unit = state.prior.noise_unit
        return normal

    def log_predictive(self, X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike | None = None) -> Tensor:
        """The log density of each target on its own, `... x n`, in the units of `Y`."""
        state = self._current()
        raw = as_rows(self._as_inputs(X), Y, Yvar, ("Y", "Yvar"))
        rows = outcomes.warp(state.prior.warps, raw)
        if Yvar is None:
            rows = replace(rows, noise=state.unseen(rows.x).noise)
        prediction = state.process.at(state.prior.embed(rows.x))
        deviation = (prediction.variance() + state.prior.noise(rows)).sqrt()
        normal = torch.distributions.Normal(prediction.mean(), deviation, validate_args=False)
        score = normal.log_prob(rows.y) + outcomes.log_slope(state.prior.warps, raw)
        return score.to(self._result_dtype(X))

    def condition_on_observations(
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike | None = None, **_: Any
    ) -> Self:
        """A new model, conditioned exactly on observations and differentiable in them.

        Args:
            X: `b x q x d` inputs.
            Y: `S x b x q x 1` targets. The batch dimensions are optional.
            noise: `b x q x 1` variances, in the units that the outcome transform produces.
        """
        state = self._current()
        rows = as_rows(self._as_inputs(X), Y, noise, ("Y", "noise"))
        y = outcomes.warp(state.prior.warps, replace(state.unseen(rows.x), y=rows.y)).y
        return self._conditioned(state, replace(rows, y=y), noise is not None)

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None
    ) -> Self:
        """What `ModelListGP` calls: as for an `ExactGP`, targets and noise arrive transformed."""
        state = self._current()
        rows = as_rows(self._as_inputs(inputs), targets, noise, ("targets", "noise"), flat=True)
        y = state.prior.offset + state.prior.scale * rows.y
        return self._conditioned(state, replace(rows, y=y), noise is not None)

    def _conditioned(self, state: State, rows: Rows, has_noise: bool) -> Self:
        noise = rows.noise * state.prior.noise_unit if has_noise else state.unseen(rows.x).noise
        return self._branch(state.condition(observed(replace(rows, noise=noise))))

    def fantasize(
        self, X: ArrayLike, sampler: MCSampler, observation_noise: Tensor | None = None, **_: Any
    ) -> Self:
        """A batch of `S x b` models, each conditioned on one draw of the observations at `X`."""
        state, x = self._current(), self._as_inputs(X)
        rows = self._unseen_rows(state, x, observation_noise, "observation_noise")
        if not len(rows):
            batch = torch.broadcast_shapes(x.shape[:-2], state.batch_shape)
            y = x.new_empty(*sampler.sample_shape, *batch, 0)
            return self._branch(state.condition(replace(rows, y=y)))
        prediction, noise = state.process.at(state.prior.embed(x)), state.prior.noise(rows)
        normal = PredictiveNormal.of(prediction, torch.float64, noise, state.batch_shape)
        y = sampler(GPyTorchPosterior(normal)).squeeze(-1)
        return self._branch(state.condition(replace(rows, y=y), prediction.observe(y, noise)))

    def summary(self) -> dict[str, Any]:
        """Row counts, the model's size and its hyperparameters."""
        state, budget = self._current(), self._settings.policy.budget
        conditioned = sum(map(len, state.conditioned))
        return {
            "rows_seen": state.tally.seen + conditioned,
            "rows_skipped": state.tally.skipped,
            "rows_held": len(state.memory.rows) + len(state.stream.recent) + conditioned,
            "rows_exact": len(state.stream.recent) + conditioned,
            "num_inducing_points": len(self.inducing_points),
            "budget": budget,
            "cap_binds": not state.stream.blank,
            "hyperparameters": {
                name.replace("raw_", ""): (p if c is None else c.transform(p)).squeeze().tolist()
                for name, p, c in state.prior.modules.named_parameters_and_constraints()
            },
        }

    @property
    def inducing_points(self) -> Tensor:
        """`M x d` locations, in raw units. Setting them carries the posterior over."""
        state = self._current()
        points = torch.cat([state.basis.inputs, state.stream.recent.x])
        return points[: self._settings.policy.budget].to(self._like)

    @inducing_points.setter
    @detached
    def inducing_points(self, values: ArrayLike) -> None:
        state, settings = self._current(), self._settings
        locations = self._as_locations(values, state.basis.inputs.shape[-1])
        policy = replace(settings.policy, budget=len(locations))
        state = state.rebuilt(state.prior, locations)
        if not state.conditioned:
            state = state.update(Rows.empty(locations), policy, None)
        self._state = state
        self._settings = replace(settings, policy=policy, pinned=not policy.move)

    @property
    def batch_shape(self) -> torch.Size:
        return self._state.batch_shape

    @property
    def model(self) -> Self:
        """The model itself, for code that unwraps a `SingleTaskVariationalGP`."""
        return self

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The inducing points and the exact rows' inputs: bounded, unlike the data."""
        return (self._pseudo_data()[0],)

    @property
    def train_targets(self) -> Tensor:
        """The posterior mean at the inducing points, then the exact targets, in raw units."""
        return self._pseudo_data()[1]

    @property
    def datapoints(self) -> Tensor:
        """`train_inputs[0]`, under the name that BoTorch's preference acquisitions read."""
        return self.train_inputs[0]

    def _pseudo_data(self) -> tuple[Tensor, Tensor]:
        state, batch = self._current(), self.batch_shape
        parts = [(rows.x, rows.y) for rows in (state.stream.recent, *state.conditioned)]
        if not state.stream.blank:
            parts.insert(0, (state.basis.inputs, state.stream.summary.values()))
        x = torch.cat([x.expand(*batch, *x.shape[-2:]) for x, _ in parts], dim=-2)
        y = torch.cat([y.expand(*batch, y.shape[-1]) for _, y in parts], dim=-1)
        return x.to(self._like), outcomes.unwarp(state.prior.warps, x, y).to(self._like)

    def transform_inputs(self, X: Tensor, input_transform: torch.nn.Module | None = None) -> Tensor:
        # Joint entropy search transforms inputs, under this flag, and then conditions on them as
        # if they were raw. Leaving them raw is what makes it right.
        return X if fantasizing.on() else super().transform_inputs(X, input_transform)

    def _set_transformed_inputs(self) -> None:
        """Nothing to do: our data stay raw in every mode."""

    def _as_inputs(self, X: ArrayLike) -> Tensor:
        return as_inputs(X, "X", self._state.basis.inputs.shape[-1], self._like.device)

    def _as_locations(self, values: ArrayLike, width: int) -> Tensor:
        locations = as_inputs(values, "inducing_points", width, self._like.device).detach()
        if locations.dim() != 2 or not len(locations) or isinstance(values, float):
            raise ValueError(
                f"Expected inducing_points to be a count or M x {width} locations, but got "
                f"{values if isinstance(values, float) else tuple(locations.shape)}."
            )
        return locations

    def _result_dtype(self, X: ArrayLike) -> torch.dtype:
        return X.dtype if isinstance(X, Tensor) and X.is_floating_point() else self._like.dtype

    @staticmethod
    def _unseen_rows(state: State, x: Tensor, noise: ArrayLike | None, name: str) -> Rows:
        """Rows at `x` whose targets are still to come, with `noise` in transformed units."""
        rows = state.unseen(x)
        if noise is None:
            return rows
        return replace(rows, noise=as_noise(noise, name, x) * state.prior.noise_unit)


paths.register(OnlineVariationalGP)
