"""The predictive equations: a sparse posterior, conditioned exactly on further rows.

A posterior is the prior corrected by a chain of stages. Stage j has anchor points X_j, and its
*cross* s_j(x) is the covariance of f(x) with f(X_j) under the stages before it. Then

    mean(x)    = μ(x) + Σ_j s_j(x) w_j
    cov(x, x′) = k(x, x′) - Σ_j s_j(x) Ω_j s_j(x′)ᵀ.

For the summary, Ω = L⁻ᵀ (I - S) L⁻¹ and w = L⁻ᵀ m. For exact rows, Ω = (cov(X, X) + Σ)⁻¹ and
w = Ω (y - mean(X)). Conditioning adds a stage and shares the others, so an M x M matrix never takes
on the batch of the candidates, and only the q-vector w takes on the batch of the fantasies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import cast

import torch
from torch import Tensor

from .algebra import extend_cholesky
from .linalg import add_diagonal, add_gram, cholesky, chunk_size, dot, inner, squared_norms, whiten
from .prior import Points, Prior, floored
from .rows import Rows
from .snapshot import detached
from .stages import Factors, MergedStage, Stage, unlinked
from .summary import Located, Summary


@dataclass(frozen=True)
class Process:
    """An immutable Gaussian process. Conditioning returns another."""

    prior: Prior
    stages: tuple[Stage | MergedStage, ...]

    @classmethod
    def of(cls, summary: Summary) -> "Process":
        basis, (mean, root) = summary.basis, summary.moments
        if not len(basis):
            return cls(basis.prior, ())
        stage = Stage.of(basis.points.features, (), basis.lower, mean.unsqueeze(-2), root)
        return cls(basis.prior, (stage,))

    @property
    def chain(self) -> tuple[Stage, ...]:
        """The stages of a process that was never merged."""
        assert not self.stages or isinstance(self.stages[0], Stage)
        return cast(tuple[Stage, ...], self.stages)

    def at(self, points: Points) -> "Prediction":
        return Prediction(self, points)

    def at_rows(self, rows: Rows) -> "Prediction":
        """`at`, for rows that will be kept."""
        return self.at(self.prior.embed_data(rows.x))

    def at_located(self, located: Located) -> "Prediction":
        """`at`, for a summary alone and rows that are located on its basis."""
        (stage,), prediction = self.chain, Prediction(self, located.points)
        prediction._crosses = [located.cross]
        prediction._factors = [stage.whitened_factors(located.features)]
        return prediction

    def query(self, points: Points) -> "Prediction":
        """`at`, for a user's points, whose prediction is not kept."""
        x = points.features
        prediction = self.suited_to(x).at(points)
        if prediction.process is self and x.dim() == 2 and len(x) < 64 and not x.requires_grad:
            vars(self)["_last_query"] = x, prediction.crosses, prediction._factors
        return prediction

    def at_arrivals(self, rows: Rows) -> "Prediction":
        """`at_rows`, outside any graph. A stream has often just predicted at the same inputs."""
        prediction = self.at_rows(rows)
        if (last := vars(self).get("_last_query")) and last[0].equal(prediction.points.features):
            prediction._crosses, prediction._factors = last[1:]
        return prediction

    def suited_to(self, x: Tensor) -> "Process":
        """This process in the form that is fastest at `... x n x d` points.

        Merging costs O(M³) once per summary. That pays for many points, and for an optimiser's.
        """
        is_optimised = x.dim() > 2 and x.requires_grad and torch.is_grad_enabled()
        is_many = self.stages and x.shape[:-1].numel() >= 2 * self.stages[0].weights.shape[-1]
        return self.merged() if is_optimised or is_many else self

    def merged(self) -> "Process":
        """The same process in one stage, if it is sparse, unbatched and outside any graph."""
        return self._merged or self

    @cached_property
    @detached
    def _merged(self) -> "Process | None":
        if any(s.weights.dim() > 1 or s.weights.requires_grad for s in self.stages):
            return None
        first = self.stages[0] if self._has_one_width() else None
        if not (isinstance(first, Stage) and first.is_mergeable):
            return None
        return Process(self.prior, (MergedStage.of(self.chain),))

    def _has_one_width(self) -> bool:
        """False if points and comparisons are both among the anchors."""
        return len({stage.anchors.shape[-1] for stage in self.stages}) == 1

    def condition(self, rows: Rows, prediction: "Prediction | None" = None) -> "Process":
        """Exact Gaussian conditioning on rows, which may have a batch shape.

        `prediction` is this process at the rows, if the caller has it already.
        """
        if not len(rows):
            return self
        return (prediction or self.at_rows(rows)).observe(rows.y, self.prior.noise(rows))

    def append(self, rows: Rows, prediction: "Prediction") -> "Process":
        """`condition` on unbatched rows, growing the last stage if it holds exact rows too."""
        earlier, last = self.stages[:-1], self.stages[-1] if self.stages else None
        if not isinstance(last, Stage) or last.noise is None:
            return self.condition(rows, prediction)
        corner, noise = prediction.noisy_root(self.prior.noise(rows))
        surprise = whiten((rows.y - prediction.mean()).unsqueeze(-2), corner)
        links = zip(last.links, prediction.links(len(earlier)), strict=True)
        grown = Stage.of(
            torch.cat([last.anchors, prediction.points.features]),
            tuple(torch.cat(pair) for pair in links),
            extend_cholesky(last.lower, prediction.factors()[-1][0], corner),
            torch.cat([last.whitened, surprise], dim=-1),
            noise=torch.cat([last.noise, noise]),
        )
        return Process(self.prior, (*earlier, grown))

    def crosses(self, features: Tensor) -> list[Tensor]:
        """s_j(x) = k(x, X_j) - Σ_{i<j} s_i(x) Ω_i s_i(X_j)ᵀ for each stage."""
        crosses: list[Tensor] = []
        for stage in self.stages:
            cross = self.prior.kernel(features, stage.anchors)
            for earlier, link in zip(crosses, stage.links, strict=True):
                cross = cross - inner(earlier, link)
            crosses.append(cross)
        return crosses

    def expand(self, features: Tensor, weights: list[Tensor]) -> Tensor:
        """Σ_j s_j(x) weights_jᵀ, `... x n x r`, for `... x r x q_j` weights on unbatched stages.

        The links act on the r rows of weights rather than on the n points, which leaves one kernel
        matrix and one product.
        """
        anchors, weights = [stage.anchors for stage in self.stages], unlinked(self.stages, weights)
        if len(anchors) > 1 and self._has_one_width():
            anchors, weights = [torch.cat(anchors)], [torch.cat(weights, dim=-1)]
        terms = (
            inner(self.prior.kernel(features, a), w) for a, w in zip(anchors, weights, strict=True)
        )
        return reduce(torch.add, terms)


class DeferredProcess(Process):
    """A summary given exact rows, conditioned on first use. Updates in a row never use it."""

    def __init__(self, summary: Summary, rows: Rows, located: Located | None = None) -> None:
        vars(self).update(prior=summary.basis.prior, _parts=(summary, rows, located))

    @cached_property
    @detached
    def stages(self) -> tuple[Stage | MergedStage, ...]:
        summary, rows, located = vars(self)["_parts"]
        process = Process.of(summary)
        return process.condition(rows, located and process.at_located(located)).stages


class Prediction:
    """A process at n points. The mean costs O(n M); the O(n M²) factors wait until needed."""

    def __init__(self, process: Process, points: Points) -> None:
        self.process, self.points = process, points
        self._links: list[Tensor] = []
        self._crosses: list[Tensor] | None = None
        self._factors: list[Factors] = []

    @property
    def crosses(self) -> list[Tensor]:
        if self._crosses is None:
            self._crosses = self.process.crosses(self.points.features)
        return self._crosses

    def singly(self, index: slice) -> "Prediction":
        """Some of these unbatched points, each as a batch of its own, with their factors."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor[index].unsqueeze(1)

        part = Prediction(self.process, Points(*map(cut, self.points)))
        part._crosses = list(map(cut, self.crosses))
        part._factors = [(cut(A), None if B is None else cut(B)) for A, B in self.factors()]
        return part

    def _in_chunks(self, marginal: Callable[["Prediction"], Tensor]) -> Tensor | None:
        """A marginal at very many points, a few at a time. None if they can go all at once."""
        (features, mean), stages = self.points, self.process.stages
        if self._crosses is not None or mean.numel() < 4096 or mean.shape != features.shape[:-1]:
            return None
        size = sum(stage.weights.shape[-1] for stage in stages)
        entries = chunk_size(mean)
        if mean.numel() * size < 4 * entries or any(s.weights.dim() > 1 for s in stages):
            return None
        step = max(entries // size, 512)
        chunks = zip(features.flatten(0, -2).split(step), mean.flatten().split(step), strict=True)
        return torch.cat([marginal(self.process.at(Points(*c))) for c in chunks]).view(mean.shape)

    def mean(self) -> Tensor:
        if (mean := self._in_chunks(Prediction._mean_alone)) is not None:
            return mean
        mean = self.points.mean
        if not self.process.stages and self.points.features.requires_grad:
            mean = mean + 0 * self.points.features.sum(-1)  # an optimiser needs some gradient
        for stage, cross in zip(self.process.stages, self.crosses, strict=True):
            mean = mean + dot(cross, stage.weights)
        return mean

    def _mean_alone(self) -> Tensor:
        """The mean without the crosses, for when no covariance will reuse them."""
        weights = [stage.weights.unsqueeze(0) for stage in self.process.stages]
        return self.points.mean + self.process.expand(self.points.features, weights).squeeze(-1)

    def factors(self) -> list[Factors]:
        if not self._factors:
            pairs = zip(self.process.stages, self.crosses, strict=True)
            self._factors[:] = [stage.factors(cross) for stage, cross in pairs]
        return self._factors

    def signed_factors(self) -> list[tuple[int, Tensor]]:
        """(sign, F) such that the covariance is k + Σ sign F Fᵀ."""
        signed = [pair for A, B in self.factors() for pair in ((-1, A), (1, B))]
        return [(sign, factor) for sign, factor in signed if factor is not None]

    def stacked_factors(self) -> tuple[Tensor, Tensor]:
        """For unbatched points, signs s and features F whose covariance is k + F diag(s) Fᵀ."""
        parts = [(1, self.points.features[:, :0]), *self.signed_factors()]
        signs = torch.cat([factor.new_full(factor.shape[-1:], sign) for sign, factor in parts])
        return signs, torch.cat([factor for _, factor in parts], dim=-1)

    def variance(self) -> Tensor:
        if (variance := self._in_chunks(Prediction.variance)) is not None:
            return variance
        variance = prior = self.process.prior.variance(self.points.features)
        for sign, factor in self.signed_factors():
            variance = torch.add(variance, squared_norms(factor), alpha=sign)
        return torch.maximum(variance, 1e-16 * prior)  # below this lies only rounding error

    def suited_to_covariance(self) -> "Prediction":
        """The same prediction, merged if it has M points in a set: a covariance repays that."""
        process = self.process
        if not process.stages or self.points.mean.shape[-1] < process.stages[0].weights.shape[-1]:
            return self
        return self if process.merged() is process else process.merged().at(self.points)

    def covariance(self) -> Tensor:
        if self.points.features.shape[-2] == 1:
            return self.variance().unsqueeze(-1)
        covariance = self.process.prior.covariance(self.points.features)
        for sign, factor in self.signed_factors():
            covariance = add_gram(covariance, factor, sign)
        return covariance

    def covariance_rows(self, index: slice) -> Tensor:
        """Some rows of the covariance, without the nugget. Each costs O(M² + n M)."""
        features, kernel = self.points.features, self.process.prior.kernel
        covariance = kernel(features[..., index, :], features)
        for stage, cross in zip(self.process.stages, self.crosses, strict=True):
            covariance = covariance - inner(stage.link(*stage.factors(cross[..., index, :])), cross)
        return covariance

    def links(self, count: int | None = None) -> tuple[Tensor, ...]:
        """s_j(x) Ω_j for the first `count` stages."""
        links, stages = self._links, self.process.stages[:count]
        for stage, factors in list(zip(stages, self.factors(), strict=False))[len(links) :]:
            links.append(stage.link(*factors))
        return tuple(links[:count])

    def relate(self, points: Points) -> tuple[Tensor, Tensor]:
        """The mean at n′ other points, and their `n′ x n` covariance with these, in O(n′ n M)."""
        process = self.process
        covariance = process.prior.kernel(points.features, self.points.features)
        if not process.stages:
            return points.mean, covariance
        weights = [
            torch.cat([stage.weights.expand(*link.shape[:-2], 1, -1), link], dim=-2)
            for stage, link in zip(process.stages, self.links(), strict=True)
        ]
        sizes = [1, covariance.shape[-1]]
        shift, explained = process.expand(points.features, weights).split(sizes, dim=-1)
        return points.mean + shift.squeeze(-1), covariance - explained

    def covariance_with(self, other: "Prediction") -> Tensor:
        """The `... x n x n_other` covariance of these unbatched points with another's.

        It takes all the other's batches in one product.
        """
        features = other.points.features
        covariance = self.process.prior.kernel(features.flatten(0, -2), self.points.features)
        pairs = zip(self.factors(), other.factors(), strict=True)
        for j, ((own, own_second), (its, its_second)) in enumerate(pairs):
            if own_second is not None or its_second is not None:  # one product, in place of two
                own, its = self.crosses[j], other.links(j + 1)[j]
            covariance = covariance.addmm(its.flatten(0, -2), own.mT, alpha=-1)
        return covariance.unflatten(0, features.shape[:-1]).mT

    def noisy_root(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of the covariance of observations here, and their floored noise."""
        variance = self.process.prior.variance(self.points.features)
        noise = floored(noise, variance)
        return cholesky(add_diagonal(self.covariance(), noise), variance), noise

    def observe(self, y: Tensor, noise: Tensor) -> Process:
        """The process given observations `y` here."""
        lower, noise = self.noisy_root(noise)
        surprise = whiten((y - self.mean()).unsqueeze(-2), lower)
        stage = Stage.of(self.points.features, self.links(), lower, surprise, noise=noise)
        return Process(self.process.prior, (*self.process.stages, stage))
