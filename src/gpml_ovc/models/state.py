"""Everything that a model knows, as one immutable value.

A model changes by swapping one state for the next, so a call that fails leaves it as it was, and
a conditioned model can share its parent's tensors.
"""

import math
from dataclasses import astuple, dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ..ovc import sites
from ..ovc.process import Prediction, Process
from ..ovc.rows import Rows, observed, require_unbatched
from ..ovc.stream import Stream, is_review_due
from ..ovc.summary import Basis, Summary
from .memory import Memory
from .module_prior import ModulePrior
from .settings import Settings


@dataclass(frozen=True)
class Tally:
    """Running counts over all rows."""

    seen: int = 0
    skipped: int = 0
    with_noise: int = 0  # rows that came with their own noise variance
    total_noise: float = 0.0
    removed: int = 0  # rows taken back, or dropped by a reset

    @classmethod
    def of(cls, rows: Rows, skipped: int = 0) -> "Tally":
        if rows.labels is not None:
            return cls(len(rows), skipped)
        count, total = torch.stack([(~rows.noise.isnan()).sum(), rows.noise.nansum()]).tolist()
        return cls(len(rows), skipped, int(count), total)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __neg__(self) -> "Tally":
        return Tally(*(-value for value in astuple(self)))


@dataclass(frozen=True)
class State:
    """A stream, the memory of its rows, and any rows conditioned on since.

    Attributes:
        process: The posterior given all of them.
    """

    prior: ModulePrior
    stream: Stream
    memory: Memory
    tally: Tally
    conditioned: tuple[Rows, ...]
    process: Process

    @classmethod
    def of(
        cls,
        prior: ModulePrior,
        stream: Stream,
        memory: Memory,
        tally: Tally,
        conditioned: tuple[Rows, ...] = (),
    ) -> "State":
        process = reduce(Process.condition, conditioned, stream.process)
        return cls(prior, stream, memory, tally, conditioned, process)

    @classmethod
    def empty(cls, prior: ModulePrior, inducing_points: Tensor) -> "State":
        summary = Summary.of_nothing(prior, inducing_points)
        stream = Stream.of(summary, Rows.empty(inducing_points), blank=True)
        return cls.of(prior, stream, Memory.empty(inducing_points), Tally())

    @property
    def basis(self) -> Basis:
        return self.stream.summary.basis

    @property
    def batch_shape(self) -> torch.Size:
        shapes = [rows.batch_shape for rows in self.conditioned]
        return torch.broadcast_shapes(*shapes) if len(shapes) > 1 else torch.Size(*shapes)

    def held_rows(self) -> Rows:
        return self.memory.rows + self.stream.recent

    def usual_arguments(self) -> Tensor:
        """The likelihood's per-row arguments for a future row: the medians, or its defaults."""
        assert self.prior.observer is not None
        defaults, like = self.prior.observer.arguments.values(), self.basis.inputs
        usual = like.new_tensor([math.nan if value is None else value for value in defaults])
        if defaults and (labels := self.held_rows().labels) is not None and len(labels):
            medians = labels[:, 1:].nanmedian(0).values
            usual = medians.where(medians > 0, medians if None in defaults else usual)
        return usual.nan_to_num(1.0)

    def future_noise(self, prediction: Prediction) -> Tensor:
        """`Rows.noise` for observations that are yet to be made at these points."""
        prior, features = self.prior, prediction.points.features
        if prior.observer is not None:
            return prior.observer.fantasy_noise(
                prediction.mean(), prediction.variance(), self.usual_arguments()
            )
        return features.new_full(features.shape[-2:-1], self.usual_noise())

    def usual_noise(self) -> float:
        """The mean of the known noise variances, or NaN if the likelihood learns its own."""
        if not self.prior.needs_noise:
            return math.nan
        return self.tally.total_noise / max(self.tally.with_noise, 1)

    def anticipate(self, x: Tensor, noise: Tensor | None = None) -> tuple[Prediction, Rows]:
        """The prediction for future observations at x, and their rows, whose targets are to be set.

        Under a pairwise likelihood those are the comparisons of all pairs among x.
        """
        if self.prior.is_pairwise and noise is None:
            if x.shape[-2] < 2:
                raise ValueError(
                    "Expected at least 2 points to compare, but got 1. Use q=2 or more."
                )
            first, second = torch.triu_indices(x.shape[-2], x.shape[-2], 1, device=x.device)
            x = torch.cat([x[..., first, :], x[..., second, :]], dim=-1)
        prediction = self.process.query(self.prior.embed(x))
        noise = self.future_noise(prediction) if noise is None else noise
        return prediction, Rows(x, noise, noise)

    def condition(self, rows: Rows, process: Process | None = None) -> "State":
        """Condition exactly on rows. `process` is the result, if the caller has it already."""
        if process is None:
            rows, process = sites.condition(self.prior.observer, self.process, rows)
        return replace(self, conditioned=(*self.conditioned, rows), process=process)

    def settled(self, settings: Settings) -> "State":
        """The state with the rows that it was conditioned on made part of its stream."""
        state = self
        if self.conditioned:
            state = replace(self, conditioned=(), process=self.stream.process)
        for rows in self.conditioned:
            require_unbatched(rows, "Updating or fitting a conditioned model")
            state = state.update(rows.detach(), settings, hold_all=True)
        return state

    def update(self, rows: Rows, settings: Settings, hold_all: bool = False) -> "State":
        """Absorb unbatched rows. `hold_all` lets the memory exceed its size."""
        state, given, rows = self.settled(settings), len(rows), observed(rows)
        stream, memory, tally = (
            state.stream,
            state.memory,
            state.tally + Tally.of(rows, given - len(rows)),
        )
        if len(rows) and settings.half_life < math.inf:
            ages = torch.arange(len(rows), -1, -1, dtype=rows.y.dtype, device=rows.y.device)
            factors = torch.exp2(-ages / settings.half_life).clamp_min(1e-60)
            rows, factor = replace(rows, weight=factors[1:]), factors[0].item()
            # Rows are folded in about once in `num_recent`, which undoes what makes fading cheap.
            is_often = settings.policy.move and 6 * len(rows) <= settings.policy.num_recent
            stream, memory = stream.faded(factor, is_often), memory.faded(factor)

        policy, observer = settings.policy, self.prior.observer
        if not (count := stream.num_due(len(rows), policy)):
            return State.of(self.prior, stream.holding(rows, observer), memory, tally)
        capacity = settings.capacity(len(state.basis) or min(policy.budget, count))
        overflows = not hold_all and len(memory.rows) + count > capacity
        size = capacity if overflows else len(memory.rows) + count
        pace = memory.count, count, len(state.basis), settings.half_life
        election = stream.election(rows, count, policy, observer, is_review_due(*pace))
        held, change, _ = election
        # Starting again from the archive wins back what each change of inducing points lost on the
        # rows held, revisits their sites, and spares a large batch from being absorbed twice.
        if observer is None:
            has_moved = change is not None or not memory.is_archived_on(state.basis)
            may_move = policy.move or len(state.basis) < policy.budget
            afresh = overflows and (count > size or (may_move and has_moved))
        elif memory.archive is None:
            afresh = overflows or 8 * count > len(memory.rows) > 0
        else:
            afresh = count > size or is_review_due(*pace, every=4)
        if afresh:
            basis = state.basis if change is None else state.basis.moved(*change)[0]
            memory, recent = memory.add(held[:count]).revisited(basis, held[count:], observer)
            memory = memory.trimmed(size, basis)
            stream = Stream.of(memory.summary(basis), recent, blank=False)
        else:
            stream, due = stream.folded(election, count, observer)
            memory = memory.add(due).trimmed(size, stream.summary.basis)
        return State.of(self.prior, stream, memory, tally)

    def rebuilt(self, prior: ModulePrior, inducing_points: Tensor | None = None) -> "State":
        """Absorb all rows afresh, under another prior or on other inducing points."""
        inputs = self.basis.inputs if inducing_points is None else inducing_points
        summary, memory, recent = Summary.of_nothing(prior, inputs), self.memory, self.stream.recent
        if self.stream.blank:
            recent, process = sites.condition(prior.observer, Process.of(summary), recent)
            stream = Stream(summary, recent, True, process)
        else:
            if prior is not self.prior:
                noise_ratio = (self.prior.learnt_noise / prior.learnt_noise).nan_to_num(1.0)
                memory = memory.carried(summary.basis, noise_ratio)
            memory, recent = memory.revisited(summary.basis, recent, prior.observer)
            stream = Stream.of(memory.summary(summary.basis), recent, blank=False)
        return State.of(prior, stream, memory, self.tally, self.conditioned)

    def reconditioned(self) -> "State":
        """`rebuilt`, for when only Gaussian rows outside the summary have changed."""
        stream = Stream.of(self.stream.summary, self.stream.recent, self.stream.blank)
        return State.of(self.prior, stream, self.memory, self.tally, self.conditioned)

    def keeping(self, kept: Tensor, half_life: float = math.inf) -> "State":
        """The state, still to be `rebuilt`, with only the held rows that a mask flags."""
        rows, size = self.held_rows(), len(self.memory.rows)
        if rows.weight is not None:  # undo the ageing by each later row that goes
            gone = rows.weight[~kept].sort().values
            later = len(gone) - torch.searchsorted(gone, rows.weight.contiguous(), right=True)
            weight = rows.weight * torch.exp2(later.to(gone) / half_life)
            rows = replace(rows, weight=weight.clamp_max(1))
        old, new = kept[:size], kept[size:]
        memory = replace(self.memory, rows=rows[:size][old], numbers=self.memory.numbers[old])
        stream = replace(self.stream, recent=rows[size:][new])
        return replace(
            self,
            stream=stream,
            memory=memory,
            tally=self.tally
            + -Tally.of(self.held_rows()[~kept])
            + Tally(removed=int((~kept).sum())),
        )

    def with_noise(self, noise: Tensor) -> "State":
        """The state, still to be `rebuilt`, with another noise variance for each row."""
        rows = self.held_rows()
        if noise.shape != rows.y.shape or self.memory.archive is not None:
            raise ValueError(
                f"Expected the likelihood's new noise to cover all {self.tally.seen} rows seen, "
                f"and all of them to be held still, but it has {noise.numel()} values and "
                f"{len(rows)} rows are held. Restore it, and give each row's noise to `update`."
            )
        rows, count = replace(rows, noise=noise), len(self.memory.rows)
        return replace(
            self,
            stream=replace(self.stream, recent=rows[count:]),
            memory=replace(self.memory, rows=rows[:count]),
            tally=Tally.of(rows, self.tally.skipped),
        )
