"""The BoTorch model."""

import math
import threading
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import torch
from botorch.models.model import Model
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.types import DEFAULT
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.utils.data import DataLoader

from ..ovc.arrays import ArrayLike, as_inputs, by_name, column_names
from ..ovc.pivoting import MARGIN
from ..ovc.rows import Rows, require_unbatched
from ..ovc.snapshot import detached
from ..ovc.stream import NUM_RECENT, PivotWeights, Policy
from ..progress import Progress
from . import (
    construction,
    conversion,
    merging,
    observations,
    outputs,
    paths,
)
from .base import StatefulModule
from .module_prior import Modules
from .predicting import Predictor
from .refit import refit
from .scaling import SETTLED_ROWS, ScaledModule
from .settings import Settings
from .state import State, Tally


class OnlineVariationalGP(Predictor, ScaledModule):
    """A sparse GP that absorbs new data in closed form, at a cost that does not grow.

    While the data fit the budget of inducing points it is the exact GP. Inputs, targets and
    predictions are in the user's units. A NaN target means "not observed", and is skipped. Targets
    with several columns give an `IndependentOutputs`, which has the same methods.

    Args:
        train_X: `n x d` inputs. There may be no rows. Dates count as Unix seconds. If it is a data
            frame, later frames are read by its column names.
        train_Y: `n x 1` or `n` targets; or `k x 2` comparisons under a `PairwiseLikelihood`.
        train_Yvar: Their noise variances, if known.
        likelihood: Any one-dimensional likelihood. By default Gaussian, with learnt noise unless
            `train_Yvar` is given.
        covar_module: By default a scaled Matérn kernel whose priors follow the data's scale.
        mean_module: By default a constant.
        inducing_points: A budget, `M x d` starting locations whose count is the budget, or None to
            add points while they pay.
        outcome_transform: By default `Standardize`, unless the targets are labels or counts.
        input_transform: Any BoTorch input transform. The default kernel needs none.
        move_inducing_points: Whether `update` may replace inducing points.
        cat_dims: Numbers or names of columns that hold category codes, for the default kernel.
        half_life: The number of later rows after which a row counts half.
        max_inducing_points: The cap on the automatic size.
        pivot_margin: The factor by which a newcomer must beat an inducing point. By default 3.
        num_recent: How many of the newest rows stay exact while the points may move. By default 32.
        pivot_weights: Maps candidates and estimates of f there to weights on their variances.
        pivot_by_usage: Whether a point's variance counts for as many rows as depend on it.
        memory_size: The most raw rows that `update` keeps for later refits. By default 2,048, or
            16 per inducing point if that is more.
        site_method: How non-Gaussian rows become Gaussian sites: "natural" or "laplace".
        row_arguments: Per-row keywords of the likelihood, such as `trials`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        several = outputs.build(cls, args, kwargs) if args or kwargs else None
        return super().__new__(cls) if several is None else several

    @detached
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
        cat_dims: Sequence[int | str] | None = None,
        half_life: float | None = None,
        *,
        max_inducing_points: int = 512,
        pivot_margin: float = MARGIN,
        num_recent: int = NUM_RECENT,
        pivot_weights: PivotWeights | None = None,
        pivot_by_usage: bool = True,
        memory_size: int | None = None,
        site_method: str = "natural",
        **row_arguments: ArrayLike,
    ) -> None:
        super().__init__()
        x = as_inputs(train_X, "train_X", None, None).detach()
        is_single = isinstance(train_X, Tensor) and train_X.dtype == torch.float32
        self._like = x.new_empty(
            0, x.shape[-1], dtype=torch.float32 if is_single else torch.float64
        )
        self._lock = threading.RLock()
        self._columns = column_names(train_X) if hasattr(train_X, "columns") else ()
        self.cat_dims = construction.column_numbers(cat_dims or (), self._columns)
        move = move_inducing_points
        budget, tolerance, start = construction.size_and_start(
            by_name(inducing_points, self._columns), max_inducing_points, move, self._like
        )
        self._settings = Settings(
            Policy(
                budget, move, pivot_margin, num_recent, pivot_weights, pivot_by_usage, tolerance
            ),
            memory_size,
            math.inf if half_life is None else half_life,
            site_method,
            pinned=bool(len(start)) and not move,
        )
        given = construction.Arguments(
            input_transform, outcome_transform, mean_module, covar_module, likelihood
        )
        self._default_modules = given.left_out()
        modules = construction.build_modules(
            given, x.flatten(0, -2).to(self._like), train_Yvar is not None, self.cat_dims
        )
        self.register_load_state_dict_post_hook(StatefulModule._after_load)
        self._start(modules, given.held_by_user(), x, train_Y, train_Yvar, row_arguments, start)
        self._rows_given = self._state.tally.seen

    @classmethod
    def from_model(cls, model: Model, **options: Any) -> Self:
        """A model with the same posterior as a `SingleTaskGP` or `SingleTaskVariationalGP`.

        The original is left alone. `options` are the constructor's: a smaller `inducing_points`
        compresses an exact GP. Several outputs, or a `ModelListGP`, give an `IndependentOutputs`.
        """
        members = [
            conversion.convert(cls, member, dict(options)) for member in conversion.members(model)
        ]
        return members[0] if len(members) == 1 else outputs.IndependentOutputs(*members)

    @detached
    def fit(self, max_steps: int = 100, progress: bool = True) -> Self:
        """Learn the hyperparameters from the rows held, and absorb those rows afresh.

        Parameters with `requires_grad=False` stay as they are. Once rows have left the memory, the
        result is kept only if it predicts held-out rows better.

        Args:
            max_steps: The most L-BFGS iterations.
            progress: Whether to report on standard error once a fit has taken a few seconds.
        """
        if not isinstance(max_steps, Integral):
            raise TypeError(
                f"Expected max_steps to be an integer, but got a {type(max_steps).__name__}. fit "
                "takes no data: give them to the constructor, or call update(X, Y).fit()."
            )
        with self._changing() as state, Progress("Fitting", progress) as report:
            state = state.settled(self._settings)
            if not len(state.held_rows()):
                return self
            if learnt := refit(state, Modules(self._modules), self._settings, max_steps, report):
                self._adopt(learnt[0], lambda prior: state.rebuilt(prior, learnt[1]))
            self._settings = replace(
                self._settings, provisional=self._settings.provisional and state.tally.seen < 2
            )
        return self

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        """The hook through which `fit_gpytorch_mll` calls `fit`, whichever objective it got."""
        self.fit()
        return mll.eval()

    @detached
    def update(
        self,
        X: ArrayLike,
        Y: ArrayLike | None = None,
        Yvar: ArrayLike | None = None,
        **row_arguments: ArrayLike,
    ) -> Self:
        """Absorb `n x d` inputs and their targets in place. `Yvar` is in the units of `Y`.

        `X` may also be a `DataLoader`, as for `update_from`.
        """
        if isinstance(X, DataLoader):
            return self.update_from(X)
        if Y is None:
            raise TypeError("Expected targets Y, but got None. To skip a row, make its target NaN.")
        with self._changing() as state:
            x = self._as_inputs(X)
            rows = observations.read(state.prior, x, Y, Yvar, row_arguments)
            require_unbatched(rows, "update")
            if not len(rows):
                return self
            if Yvar is None and state.prior.needs_noise:
                raise ValueError(
                    "Expected Yvar, as this model was built with known noise and learns none, but "
                    "got None. Pass the noise variance of each row."
                )
            if self._settings.provisional:
                self._absorb_first(x, Y, Yvar, row_arguments)
            else:
                self._state = state.update(rows, self._settings)
        return self

    def update_from(self, batches: Iterable[Sequence[ArrayLike]], progress: bool = True) -> Self:
        """Absorb each `(X, Y)` or `(X, Y, Yvar)` of a `DataLoader` or iterable, all or nothing."""
        with self._changing():
            outputs.absorb_batches(self, batches, progress)
        return self

    @detached
    def remove(self, X: ArrayLike, Y: ArrayLike, **row_arguments: ArrayLike) -> Self:
        """Take back rows exactly, as if they had never come. They must be among the rows held."""
        with self._changing() as state:
            state = state.settled(self._settings)
            names = list(state.prior.observer.arguments) if state.prior.observer else []
            unknown = dict.fromkeys(names, 2.0**53)  # large enough to allow any count
            rows = observations.read(
                state.prior, self._as_inputs(X), Y, None, {**unknown, **row_arguments}
            )
            require_unbatched(rows, "remove")
            columns = [1 + names.index(name) for name in row_arguments]
            found = observations.find(rows, state.held_rows(), state.tally.seen, columns)
            self._drop(state, found)
        return self

    @detached
    def reset(self) -> Self:
        """Drop the data. The hyperparameters and scales stay, and so do points that cannot move."""
        with self._changing() as state:
            points = state.basis.inputs
            empty = State.empty(state.prior, points[:0] if self._settings.policy.move else points)
            tally = Tally(removed=state.tally.removed + state.tally.seen)
            if state.prior.needs_noise:  # future rows are expected to be as noisy as past ones
                tally = replace(tally, with_noise=1, total_noise=state.usual_noise())
            self._state = replace(empty, tally=tally)
            self._settings = replace(self._settings, scaled_on=0)
        return self

    @detached
    def merge(self, other: "OnlineVariationalGP") -> Self:
        """Add another model's data, as if its rows had been absorbed here. It is left alone.

        Unless it still holds all its rows, it must have our hyperparameters and scales.
        """
        if not isinstance(other, Predictor) or other is self:
            raise TypeError(
                f"Expected another single-output OnlineVariationalGP, but got "
                f"{type(other).__name__}."
            )
        if other._like.device != self._like.device:
            other = deepcopy(other).to(self._like.device)
        theirs = other._current().settled(other._settings)
        with self._changing() as state:
            state = state.settled(self._settings)
            merging.require_compatible(state, theirs)
            if self._settings.provisional and theirs.memory.archive is None:
                rows = state.held_rows() + theirs.held_rows()
                self._rescale(Modules(self._modules), rows, state.rebuilt)
                state = self._state
            self._state = merging.merged(state, theirs, self._settings)
            self._settings = replace(
                self._settings,
                provisional=self._settings.provisional and self._state.tally.seen < SETTLED_ROWS,
            )
        return self

    def summary(self) -> dict[str, Any]:
        """Row counts, the model's size and its hyperparameters.

        Returns:
            `rows_seen` (absorbed) and `rows_skipped` (NaN targets); `rows_held`, the raw rows kept
            for refits, and `rows_exact`, those of them conditioned on without approximation;
            `num_inducing_points`, `budget` and whether that `cap_binds`; and `hyperparameters`, in
            the units that the transforms produce.
        """
        state, budget = self._current(), self._settings.policy.budget
        conditioned = sum(map(len, state.conditioned))
        modules = state.prior.modules
        return {
            "rows_seen": state.tally.seen + conditioned,
            "rows_skipped": state.tally.skipped,
            "rows_held": len(state.memory.rows) + len(state.stream.recent) + conditioned,
            "rows_exact": len(state.stream.recent) + conditioned,
            "num_inducing_points": len(self.inducing_points),
            "budget": budget,
            "cap_binds": not state.stream.blank and len(state.basis) >= budget,
            "hyperparameters": {
                **{f"{name}.nu": m.nu for name, m in modules.named_modules() if hasattr(m, "nu")},
                **{
                    name.replace("raw_", ""): (p if c is None else c.transform(p))
                    .squeeze()
                    .tolist()
                    for name, p, c in modules.named_parameters_and_constraints()
                    if not name.startswith("input_transform.network")
                },
            },
        }

    @property
    def inducing_points(self) -> Tensor:
        """`M x d` locations, in raw units. Setting them carries the posterior over."""
        return self._raw_inducing_points().to(self._like, copy=True)

    @inducing_points.setter
    @detached
    def inducing_points(self, values: ArrayLike) -> None:
        locations = construction.as_locations(by_name(values, self._columns), self._like)
        with self._changing() as state:
            policy = replace(self._settings.policy, budget=len(locations), tolerance=None)
            self._settings = replace(self._settings, policy=policy, pinned=not policy.move)
            state = state.rebuilt(state.prior, locations)
            self._state = (
                state if state.conditioned else state.update(Rows.empty(locations), self._settings)
            )

    def _raw_inducing_points(self) -> Tensor:
        """While the model is exact, its rows serve."""
        state = self._current()
        if not state.stream.blank:
            return state.basis.inputs
        rows = state.stream.recent.unpaired(self._like.shape[-1])
        return torch.cat([state.basis.inputs, rows.x])[: self._settings.policy.budget]


OnlineVariationalGP.register(outputs.IndependentOutputs)
paths.register(OnlineVariationalGP, outputs.IndependentOutputs)
