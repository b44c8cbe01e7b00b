"""Everything that a model knows, as one immutable value.

A model changes by swapping one state for the next, so a call that fails leaves it as it was, and
a conditioned model can share its parent's tensors.
"""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ..ovc.process import Process
from ..ovc.rows import Rows, observed, require_unbatched
from ..ovc.stream import Policy, Stream, elect, fold
from ..ovc.summary import Basis, Summary
from .memory import Memory
from .module_prior import ModulePrior


@dataclass(frozen=True)
class Tally:
    """Running counts over all rows."""

    seen: int = 0
    skipped: int = 0
    with_noise: int = 0  # rows that came with their own noise variance
    total_noise: float = 0.0

    def add(self, rows: Rows, skipped: int, has_noise: bool) -> "Tally":
        noise = rows.noise[~rows.noise.isnan()] if has_noise else rows.noise[:0]
        return Tally(
            self.seen + len(rows),
            self.skipped + skipped,
            self.with_noise + len(noise),
            self.total_noise + (noise.sum().item() if has_noise else 0.0),
        )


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

    def unseen(self, x: Tensor) -> Rows:
        """Rows at `x` whose targets are still to come, with the noise that they should have."""
        noise = torch.nan
        if self.prior.needs_noise:
            noise = self.tally.total_noise / max(self.tally.with_noise, 1)
        unknown = x.new_full(x.shape[-2:-1], noise)
        return Rows(x, unknown, unknown)

    def condition(self, rows: Rows, process: Process | None = None) -> "State":
        """Condition exactly on rows. `process` is the result, if the caller has it already."""
        process = self.process.condition(rows) if process is None else process
        return replace(self, conditioned=(*self.conditioned, rows), process=process)

    def settled(self, policy: Policy, memory_size: int | None) -> "State":
        """The state with the rows that it was conditioned on made part of its stream."""
        state = self
        if self.conditioned:
            state = replace(self, conditioned=(), process=self.stream.process)
        for rows in self.conditioned:
            require_unbatched(rows, "Updating or fitting a conditioned model")
            state = state.update(rows.detach(), policy, memory_size)
        return state

    def update(
        self, rows: Rows, policy: Policy, memory_size: int | None, has_noise: bool = True
    ) -> "State":
        """Absorb unbatched rows. With no `memory_size`, all of them are held."""
        state, given, rows = self.settled(policy, memory_size), len(rows), observed(rows)
        tally = state.tally.add(rows, given - len(rows), has_noise)
        memory, summary = state.memory, state.stream.summary
        due, recent = state.stream.split(rows, policy)
        if not len(due):
            stream = state.stream.holding(rows, recent)
            return State.of(self.prior, stream, memory, tally)
        memory = memory.add(due)
        if memory_size is None or len(memory.rows) <= memory_size:
            summary = fold(summary, due, policy)
        else:
            change = elect(summary, due, policy)
            basis = summary.basis if change is None else summary.basis.moved(*change)[0]
            memory = memory.trimmed(memory_size, basis)
            # Starting again from the archive wins back what each change of inducing points lost
            # on the rows still held, and spares a large batch from being absorbed twice.
            afresh = policy.move or change is not None or len(due) > memory_size
            summary = memory.summary(basis) if afresh else summary.absorb(due)
        return State.of(self.prior, Stream.of(summary, recent, blank=False), memory, tally)

    def with_noise(self, noise: Tensor) -> "State":
        """The state, still to be `rebuilt`, with another noise variance for each row."""
        rows = self.held_rows()
        if noise.shape != rows.y.shape or self.memory.archive is not None:
            raise ValueError(
                f"Expected the likelihood's new noise to cover all {self.tally.seen} rows seen, and "
                f"all of them to be held still, but it has {noise.numel()} values and {len(rows)} "
                "rows are held. Restore it, and give each row's noise to `update`."
            )
        rows, count = replace(rows, noise=noise), len(self.memory.rows)
        return replace(
            self,
            stream=replace(self.stream, recent=rows[count:]),
            memory=replace(self.memory, rows=rows[:count]),
            tally=replace(self.tally, with_noise=len(rows), total_noise=noise.sum().item()),
        )

    def rebuilt(self, prior: ModulePrior, inducing_points: Tensor | None = None) -> "State":
        """Absorb all rows afresh, under another prior or on other inducing points."""
        inputs = self.basis.inputs if inducing_points is None else inducing_points
        summary, memory = Summary.of_nothing(prior, inputs), self.memory
        if not self.stream.blank:
            if prior is not self.prior:
                noise_ratio = (self.prior.learnt_noise / prior.learnt_noise).nan_to_num(1.0)
                memory = memory.carried(summary.basis, noise_ratio)
            summary = memory.summary(summary.basis)
        stream = Stream.of(summary, self.stream.recent, self.stream.blank)
        return State.of(prior, stream, memory, self.tally, self.conditioned)
