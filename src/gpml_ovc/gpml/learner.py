"""The few-shot learner."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike, as_inputs
from ..ovc.linalg import chunk_size
from . import episodes, fitting, frames, prediction
from .batching import own_padding
from .inducing import InducingTasks
from .meta import Loss, MetaModel, Method
from .scaling import Scaling
from .tasks import EndlessTasks, TaskBatch, Tasks
from .training import Schedule

if TYPE_CHECKING:
    import pandas as pd
    from botorch.models.model import Model

FORMAT_VERSION = 1


class GPML(nn.Module):
    """Learns from past tasks how to predict a new one from a few points.

    A GP over tasks (Nguyen, Low and Jaillet, 2021) gives each task its own starting weights for a
    network, gradient steps adapt them, and a GP on the residual gives calibrated error bars.

    Args:
        network: Any module from `n x d` to `n x m`; it is copied. By default a small MLP.
        num_inducing_tasks: With none, and no residual GP, this is MAML. With the residual GP, a few
            long past tasks get none, as they would be memorised.
        variant: "full" (equation 4), "lite" (equation 3) or "bayes" (sampled weights).
        inner_steps: Gradient steps on the support. By default 1, or none if the residual GP is
            there to adapt in closed form.
        inner_lr: Their size, or its starting value.
        learn_inner_lr: Whether each layer learns its own step size.
        first_order: Whether to leave second derivatives out of the meta-gradient.
        loss: `loss(outputs, targets)` for the inner steps and, with no residual GP, for
            meta-training. By default the squared error.
        residual: Whether to add the residual GP. By default yes, unless the variant is "bayes" or
            there is a custom loss.
        task_weights: Names of the parameters or submodules that differ by task. By default all.
        hyperparameters: Whether the task GP's are "shared", per "layer" or per "weight".
        standardize: Whether the network sees standardised data. Under a custom loss, targets that
            all lie in [0, 1] are taken for labels and left alone. A few long tasks that differ
            greatly in level or scale are each standardised, and a new task's units are inferred.
        noise: The starting noise variance of the inducing tasks' weights.
        spread: The starting deviation of their weights from the network's.
    """

    _template: nn.Module | None
    _loss: Loss | None

    def __init__(
        self,
        network: nn.Module | None = None,
        num_inducing_tasks: int = 16,
        variant: str = "full",
        *,
        inner_steps: int | None = None,
        inner_lr: float = 0.01,
        learn_inner_lr: bool = True,
        first_order: bool = False,
        loss: Loss | None = None,
        residual: bool | None = None,
        task_weights: Sequence[str] | None = None,
        hyperparameters: str = "shared",
        standardize: bool = True,
        noise: float = 0.0003,
        spread: float = 0.05,
    ) -> None:
        super().__init__()
        _require_choice("variant", variant, ("full", "lite", "bayes"))
        _require_choice("hyperparameters", hyperparameters, ("shared", "layer", "weight"))
        residual = (variant != "bayes" and loss is None) if residual is None else residual
        inner_steps = int(not residual) if inner_steps is None else inner_steps
        if min(num_inducing_tasks, inner_steps) < 0 or inner_lr <= 0:
            raise ValueError(
                "Expected non-negative num_inducing_tasks and inner_steps and a positive inner_lr, "
                f"but got {num_inducing_tasks}, {inner_steps} and {inner_lr}."
            )
        self.method = Method(
            num_inducing_tasks=num_inducing_tasks,
            variant=variant,
            inner_steps=inner_steps,
            inner_lr=inner_lr,
            learn_inner_lr=learn_inner_lr,
            first_order=first_order,
            residual=residual,
            task_weights=task_weights,
            hyperparameters=hyperparameters,
            standardize=standardize,
            noise=noise,
            spread=spread,
        )
        vars(self).update(_template=network, _loss=loss)  # not submodules: they are never trained
        self.model: MetaModel | None = None
        self._encoding: frames.Encoding | None = None
        self._report: dict[str, Any] = {}

    def fit(
        self,
        tasks: Tasks | EndlessTasks | Sequence[tuple[ArrayLike, ArrayLike]],
        shots: int | tuple[int, int] | range = (1, 10),
        *,
        support: str = "random",
        validation: Tasks | float = 0.15,
        steps: int = 8000,
        max_seconds: float | None = None,
        batch_size: int = 32,
        queries: int = 24,
        lr: float = 0.003,
        anneal: bool = True,
        max_grad_norm: float | None = 1.0,
        patience: int | None = 1000,
        seed: int | None = None,
        progress: bool = True,
    ) -> Self:
        """Train from scratch, and keep the weights that do best on held-out tasks.

        Ctrl-C ends training early, with the best weights so far.

        Args:
            tasks: Past tasks. One with too few rows trains with fewer shots; one with a single row
                is skipped, and counted in `summary()`.
            shots: The support size to prepare for, or its least and greatest values.
            support: "random", or "earliest" to forecast each task from its first rows.
            validation: Held-out tasks, or the share of `tasks` to hold out.
            steps: The most meta-steps.
            max_seconds: A time limit, into which the learning-rate schedule is fitted.
            batch_size: Tasks per step.
            queries: The most points per task that are scored in a step.
            lr: Adam's peak learning rate.
            anneal: Whether that rate warms up and decays.
            max_grad_norm: Where gradients are clipped.
            patience: Stop when the best step is this many steps ago, and in the first half of
                those taken. Endless tasks cannot be overfitted, and never stop early.
            seed: Makes the run repeatable. By default it is drawn from torch's generator.
            progress: Whether to show a progress bar once training has taken a few seconds.
        """
        _require_choice("support", support, ("random", "earliest"))
        least, most = (
            (shots, shots) if isinstance(shots, int | np.integer) else (min(shots), max(shots))
        )
        if least < 0 or min(most, steps, batch_size, queries) < 1:
            raise ValueError(
                "Expected positive shots, steps, batch_size and queries, but got "
                f"{shots}, {steps}, {batch_size} and {queries}."
            )
        protocol = episodes.Protocol((int(least), int(most)), queries, support == "earliest")
        source = tasks if isinstance(tasks, Tasks | EndlessTasks) else Tasks.from_pairs(tasks)
        patience = patience if isinstance(source, Tasks) else None
        schedule = Schedule(
            steps, max_seconds, batch_size, lr, anneal, max_grad_norm, patience, progress
        )
        seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
        gpus = range(torch.cuda.device_count())  # named, or torch warns where there are several
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            torch.manual_seed(seed)
            self.model, self._report = fitting.fit(
                self._template, self.method, self._loss, source, validation, protocol, schedule
            )
        self._encoding = source.encoding if isinstance(source, Tasks) else None
        return self

    def summary(self) -> dict[str, Any]:
        """How training went.

        The keys are `tasks` (those used), `tasks_skipped`, `tasks_held_out`, `inducing_tasks`,
        `own_units` (whether each task was standardised), `steps`, `best_step`, `validation_loss`
        and `outcome`.
        """
        return dict(self._report)

    @property
    def inducing_tasks(self) -> InducingTasks:
        """The learnt typical tasks, as functions in the user's units."""
        return self._fitted().inducing_tasks

    def nearest_inducing_task(self, tasks: Tasks) -> tuple[Tensor, Tensor]:
        """For each task, the index of the nearest and their mean squared difference."""
        if not len(self.inducing_tasks):
            raise ValueError(
                "Expected a learner with inducing tasks, but this one has none. With a few long "
                "past tasks, only residual=False keeps them."
            )
        distance, index = self.inducing_tasks.distances_to(tasks).min(dim=1)
        return index, distance

    def predict(
        self, support_x: ArrayLike, support_y: ArrayLike, query_x: ArrayLike
    ) -> MultivariateNormal:
        """The joint distribution of a task's noisy targets at `q x d` queries.

        The support is `k x d` and `k x m`. Leading dimensions make a batch of tasks, in which NaN
        targets pad the shorter ones. With m > 1 the result is a `MultitaskMultivariateNormal`.
        """
        model = self._fitted()
        x, y = model.inducing_tasks.scaling.as_support(support_x, support_y)
        query = as_inputs(query_x, "query_x", x.shape[-1], x.device)
        try:
            batch = torch.broadcast_shapes(x.shape[:-2], query.shape[:-2])
        except RuntimeError as error:
            raise ValueError(
                f"Expected queries for each task of the support, which has shape {tuple(x.shape)}, "
                f"but query_x has shape {tuple(query.shape)}."
            ) from error
        x, y, query = (
            t.expand(*batch, -1, -1).reshape(batch.numel(), *t.shape[-2:]) for t in (x, y, query)
        )
        return prediction.predict(model, TaskBatch.of(x, y), query, batch)

    def predict_frame(
        self, support: "pd.DataFrame", query: "pd.DataFrame", level: float = 0.9
    ) -> "pd.DataFrame":
        """The `mean`, `std`, `lower` and `upper` of each query row's target, on the query's index.

        If both frames have the task column, each task is predicted from its own support rows.
        With several targets, the columns have a level above for the target.
        """
        encoding = self._frame_encoding()
        if not 0 < level < 1:
            raise ValueError(f"Expected a level between 0 and 1, such as 0.9, but got {level}.")
        x, query_x = (frames.encode_inputs(frame, encoding) for frame in (support, query))
        y = frames.encode_targets(support, encoding)
        mean, deviation = np.empty((2, len(query), y.shape[1]))
        tasks = frames.match_tasks(support, query, encoding["task"])
        for seen, asked in frames.in_batches(tasks, chunk_size(self.inducing_tasks.pivots) // 64):
            targets = np.where(seen[..., None] < 0, np.nan, y[seen])
            normal = self.predict(x[own_padding(seen)], targets, query_x[own_padding(asked)])
            for result, values in ((mean, normal.mean), (deviation, normal.stddev)):
                table = values.numpy(force=True).reshape(*asked.shape, -1)
                result[asked[asked >= 0]] = table[asked >= 0]
        return frames.interval_table(mean, deviation, level, query.index, encoding["targets"])

    def encode(self, frame: "pd.DataFrame") -> Tensor:
        """A frame's `n x d` inputs as in training, for `predict` and for the model of `adapt`."""
        x = frames.encode_inputs(frame, self._frame_encoding())
        return torch.as_tensor(x, device=self.inducing_tasks.pivots.device)

    def adapt(
        self, support_x: ArrayLike, support_y: ArrayLike | None = None, **options: Any
    ) -> "Model":
        """An `OnlineVariationalGP` with the learnt prior for this task, holding its support.

        The adapted network in its mean and kernel is frozen: call `adapt` again to renew it. With
        several targets the result is an `IndependentOutputs`. `options` go to the constructor.
        After training on a frame, the support may be one frame; give the model `encode(frame)`.
        """
        from .bridge import as_botorch_model

        if support_y is None:
            if not hasattr(support_x, "columns"):
                raise TypeError("Expected support_y, or a frame with the targets, but got neither.")
            encoding = self._frame_encoding()
            frames.require_one_task(support_x, encoding["task"])
            support_x, support_y = (
                self.encode(support_x),
                frames.encode_targets(support_x, encoding),
            )
        x, y = self.inducing_tasks.scaling.as_support(support_x, support_y)
        if x.dim() != 2:
            raise ValueError(f"Expected one task's k x d support, but got shape {tuple(x.shape)}.")
        return as_botorch_model(self._fitted(), x, y, options)

    def _frame_encoding(self) -> frames.Encoding:
        self._fitted()
        if self._encoding is None:
            raise ValueError(
                "Expected a learner fitted on Tasks.from_frame, but this one saw arrays. Pass "
                "arrays of inputs and targets to predict or adapt."
            )
        return self._encoding

    def _fitted(self) -> MetaModel:
        if self.model is None:
            raise RuntimeError("Expected a trained learner. Call fit or load_state_dict first.")
        return self.model

    def get_extra_state(self) -> dict[str, Any]:
        method = asdict(self.method)
        return {
            "version": FORMAT_VERSION,
            "method": method,
            "encoding": self._encoding,
            "report": self._report,
        }

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self._encoding, self._report = state["encoding"], state["report"]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a saved learner, or raise and change nothing."""
        before = dict(vars(self), _modules=dict(self._modules))
        try:
            return super().load_state_dict(*args, **kwargs)
        except BaseException:
            vars(self).clear()
            vars(self).update(before)
            raise

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The data set the modules' shapes, so they are built here, before their values arrive.
        extra, stem = state_dict.get(f"{prefix}_extra_state"), f"{prefix}model.inducing_tasks."
        if extra is not None and f"{stem}pivots" in state_dict:
            if extra["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"Expected saved state of format {FORMAT_VERSION} or older, but got format "
                    f"{extra['version']}. Upgrade gpml_ovc."
                )
            self.method, pivots = Method(**extra["method"]), state_dict[f"{stem}pivots"]
            scaling = Scaling(pivots.shape[-1], len(state_dict[f"{stem}scaling.y_mean"]))
            count = len(state_dict[f"{stem}offsets"])
            method = replace(self.method, num_inducing_tasks=count)
            with torch.random.fork_rng([]):
                self.model = MetaModel(self._template, scaling, method, self._loss).to(pivots)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Expected {name} to be one of {choices}, but got {value!r}.")
