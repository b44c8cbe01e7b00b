"""What a refit can draw on: a bounded set of raw rows, and a summary of all the others.

A summary is exact only for the kernel that it was made under. So a model keeps raw rows too, and
rows that leave the memory enter an archive of their own: nothing is subtracted or counted twice.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ovc import algebra, sites
from ..ovc.algebra import Sums
from ..ovc.linalg import JITTER, eye_like, whiten
from ..ovc.observer import Observer
from ..ovc.pivoting import even_sample, sample_priority
from ..ovc.rows import Rows
from ..ovc.summary import Basis, Summary

MEMORY_SIZE = 2048


@dataclass(frozen=True)
class Archive:
    """c̃ and C̃ of rows that are no longer held.

    The leading dimension of each field separates rows whose noise is the likelihood's (0), which
    must be reweighted when that changes, from rows that came with their own (1).
    """

    basis: Basis
    sums: Sums
    level: Tensor  # Σ φ/σ², with which a change of the constant mean is exact
    precision: Tensor  # Σ 1/σ²

    @classmethod
    def empty(cls, basis: Basis) -> "Archive":
        zeros, size = basis.lower.new_zeros, len(basis)
        return cls(basis, Sums(zeros(2, size), zeros(2, size, size)), zeros(2, size), zeros(2))

    def absorb(self, rows: Rows) -> "Archive":
        c, C, level, precision = (t.clone() for t in (*self.sums, self.level, self.precision))
        learnt = rows.noise.isnan()
        for kind, chosen in enumerate((learnt, ~learnt)):
            part = rows if chosen.all() else rows[chosen]
            for features, residuals, noise, _ in self.basis.regression(part):
                sums = algebra.data_sums(features, residuals, noise)
                c[kind] += sums.c
                C[kind] += sums.C
                level[kind] += noise.reciprocal() @ features
                precision[kind] += noise.reciprocal().sum()
        return Archive(self.basis, Sums(c, C), level, precision)

    def __add__(self, other: "Archive") -> "Archive":
        """The archive of both sets of rows, which must share a basis."""
        sums = algebra.add_sums(self.sums, other.sums)
        return Archive(self.basis, sums, self.level + other.level, self.precision + other.precision)

    def scaled(self, weight: Tensor) -> "Archive":
        """With the precision of each kind of row multiplied by its weight."""
        sums = Sums(weight[:, None] * self.sums.c, weight[:, None, None] * self.sums.C)
        return Archive(self.basis, sums, weight[:, None] * self.level, weight * self.precision)

    def moved(self, basis: Basis) -> "Archive":
        """The archive on other inducing points, under the same prior."""
        if torch.equal(basis.inputs, self.basis.inputs):
            return replace(self, basis=basis)
        # T = L⁻¹ K(Z, Z′) L′⁻ᵀ
        transfer = whiten(basis.features(self.basis.points).mT, self.basis.lower).mT
        return self._projected(basis, transfer)

    def _projected(self, basis: Basis, transfer: Tensor) -> "Archive":
        sums = algebra.project_sums(self.sums, transfer)
        return Archive(basis, sums, self.level @ transfer, self.precision)

    def carried(self, basis: Basis, probes: Tensor, noise_ratio: Tensor) -> "Archive":
        """The archive under another prior, discounted by how badly it translates.

        The sums say how the targets regress on the old features. Regressing the new features and
        the change of mean on the old features too, φ′ ≈ Tᵀ φ and μ′ - μ ≈ a + tᵀ φ, makes that a
        factor on the new v. T is estimated from p probes, so with a mean squared residual e the
        factor is no more precise than p / e, and the sums are divided by 1 + e Σσ⁻² / p.

        Args:
            basis: The new inducing points and prior.
            probes: Inputs like those archived.
            noise_ratio: The likelihood's old noise over its new noise.
        """
        probes = torch.cat([self.basis.inputs, probes])
        old, new = self.basis.prior.embed(probes), basis.prior.embed(probes)
        source = self.basis.features(old)
        change = new.mean - old.mean
        target = torch.cat([basis.features(new), (change - change.mean()).unsqueeze(-1)], dim=-1)
        ridge = (JITTER * source.square().sum(-1).mean()).sqrt() * eye_like(source)
        padded = torch.nn.functional.pad(target, (0, 0, 0, len(ridge)))
        solution = torch.linalg.lstsq(torch.cat([source, ridge]), padded, driver="gels").solution
        spare = max(len(probes) - len(ridge), 1)
        error = (target - source @ solution).square().sum() / spare

        weight = torch.stack([noise_ratio, torch.ones_like(noise_ratio)])
        weight = weight / (1 + error * weight * self.precision / spare)
        c, C = self.sums
        c = c - C @ solution[:, -1] - change.mean() * self.level
        return replace(self, sums=Sums(c, C)).scaled(weight)._projected(basis, solution[:, :-1])

    @property
    def total(self) -> Sums:
        return Sums(self.sums.c.sum(0), self.sums.C.sum(0))


@dataclass(frozen=True)
class Memory:
    """All rows that a stream has folded in: each is either held or archived.

    Attributes:
        rows: The rows held, oldest first.
        numbers: Their positions in the stream.
        count: How many rows have been added.
        archive: The others, if there are any.
    """

    rows: Rows
    numbers: Tensor
    count: int = 0
    archive: Archive | None = None

    @classmethod
    def empty(cls, like: Tensor) -> "Memory":
        return cls(Rows.empty(like), like.new_empty(0, dtype=torch.long))

    def add(self, rows: Rows) -> "Memory":
        count = self.count + len(rows)
        numbers = torch.arange(self.count, count, device=rows.x.device)
        return Memory(self.rows + rows, torch.cat([self.numbers, numbers]), count, self.archive)

    def is_archived_on(self, basis: Basis) -> bool:
        """Whether these were the inducing points when rows last left."""
        return self.archive is not None and torch.equal(self.archive.basis.inputs, basis.inputs)

    def trimmed(self, size: int, basis: Basis) -> "Memory":
        """At most `size` rows: the newest half, and an even sample of the past."""
        if len(self.rows) <= size:
            return self
        size -= size // 8  # leave room, so that rows are archived in blocks
        priority = sample_priority(self.numbers)
        priority[len(priority) - size // 2 :] = -1
        kept = priority.topk(size, largest=False).indices.sort().values
        is_gone = torch.ones_like(priority, dtype=torch.bool).index_fill_(0, kept, False)
        archive = Archive.empty(basis) if self.archive is None else self.archive.moved(basis)
        archive = archive.absorb(self.rows[is_gone.nonzero().squeeze(-1)])
        return Memory(self.rows[kept], self.numbers[kept], self.count, archive)

    def carried(self, basis: Basis, noise_ratio: Tensor) -> "Memory":
        """The memory under another prior."""
        if self.archive is None:
            return self
        x = self.rows.unpaired(basis.inputs.shape[-1]).x
        probes = x[even_sample(len(x), max(MEMORY_SIZE, 4 * len(basis)), x.device)]
        return replace(self, archive=self.archive.carried(basis, probes, noise_ratio))

    def faded(self, factor: float) -> "Memory":
        """The memory with the weight of all its rows multiplied by `factor`."""
        archive = self.archive and self.archive.scaled(
            self.archive.precision.new_full((2,), factor)
        )
        return replace(self, rows=self.rows.faded(factor), archive=archive)

    def revisited(
        self, basis: Basis, recent: Rows, observer: Observer | None
    ) -> tuple["Memory", Rows]:
        """The memory and some later rows, with all their sites found afresh given the archive."""
        if observer is None:
            return self, recent
        rows = sites.against_summary(observer, self._archived(basis), self.rows + recent)
        return replace(self, rows=rows[: len(self.rows)]), rows[len(self.rows) :]

    def summary(self, basis: Basis) -> Summary:
        """The posterior given all rows, on inducing points that share the archive's prior."""
        if self.archive is None or not len(self.rows):
            return self._archived(basis).absorb(self.rows)
        sums = algebra.add_sums(self.archive.moved(basis).total, basis.sums(self.rows))
        return Summary(basis, algebra.implied_moments(sums))

    def _archived(self, basis: Basis) -> Summary:
        """The posterior given the archived rows alone."""
        if self.archive is None:
            return Summary.of_prior(basis)
        return Summary(basis, algebra.implied_moments(self.archive.moved(basis).total))
