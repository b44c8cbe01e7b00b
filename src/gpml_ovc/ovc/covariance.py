"""Posterior covariances as linear operators that compute only the part that is read.

BoTorch's noisy acquisitions read q rows of a covariance over the baseline and the candidates, and
a likelihood's variance reads the diagonal. Neither should pay for the whole matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    MatmulLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from .linalg import add_diagonal, cholesky
from .process import Prediction

LARGEST_DENSE = 256
"""Operators over more points than this stay sums of lazy terms, so that their parts are cheap."""


def _modes() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


@contextmanager
def _in_modes(is_inference: bool, has_gradients: bool) -> Iterator[None]:
    with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
        yield


class Source(ABC):
    """The ways to compute a covariance. Results are precise, and broadcast to its shape.

    Args:
        like: A `... x n` tensor of the dtype that users are to see.
    """

    def __init__(self, like: Tensor) -> None:
        self.like, self.shape = like, like.shape + like.shape[-1:]
        self._modes = _modes()

    def as_when_made(self) -> AbstractContextManager[None]:
        """What is computed late is cached, so it must not depend on the mode of the first call."""
        return nullcontext() if _modes() == self._modes else _in_modes(*self._modes)

    @cached_property
    def variance(self) -> Tensor:
        with self.as_when_made():
            return self._variance()

    @cached_property
    def dense(self) -> Tensor:
        with self.as_when_made():
            return self._dense()

    def operator(self) -> LinearOperator:
        return _DenseCovariance.of(self)

    @abstractmethod
    def _variance(self) -> Tensor: ...

    @abstractmethod
    def _dense(self) -> Tensor: ...

    @abstractmethod
    def rows(self, index: slice) -> Tensor: ...


class Joint(Source):
    """The covariance of a prediction, with any noise."""

    def __init__(self, like: Tensor, prediction: Prediction, noise: Tensor | None) -> None:
        super().__init__(like)
        self.prediction, self.noise = prediction, noise

    def _variance(self) -> Tensor:
        variance = self.prediction.variance()
        return variance if self.noise is None else variance + self.noise

    def _dense(self) -> Tensor:
        dense = self.prediction.suited_to_covariance().covariance()
        return dense if self.noise is None else add_diagonal(dense, self.noise)

    @cached_property
    def lower(self) -> Tensor:
        with self.as_when_made():
            return cholesky(self.dense)

    def operator(self) -> LinearOperator:
        return _LazyCovariance.of(self) if self.shape[-1] > LARGEST_DENSE else super().operator()

    def _white_noise(self) -> Tensor:
        white = self.prediction.points.features.new_zeros(self.shape[-1])
        white = white + self.prediction.process.prior.nugget
        return white if self.noise is None else white + self.noise

    def rows(self, index: slice) -> Tensor:
        white = self._white_noise()
        columns = torch.arange(self.shape[-1], device=white.device)
        is_diagonal = columns[index, None] == columns
        return self.prediction.covariance_rows(index) + is_diagonal * white.unsqueeze(-2)

    def lazy(self) -> LinearOperator:
        kernel = self.prediction.process.prior.lazy_covariance(self.prediction.points.features)
        terms = [kernel, DiagLinearOperator(self._white_noise().to(kernel.dtype))]
        for sign, factor in self.prediction.signed_factors():
            factor = factor.to(kernel.dtype)
            terms.append(MatmulLinearOperator(factor, sign * factor.mT))
        return SumLinearOperator(*(term.expand(*self.shape) for term in terms))


class Stack(Source):
    """Several covariances along a last batch dimension."""

    def __init__(self, like: Tensor, parts: Sequence[LinearOperator]) -> None:
        super().__init__(like)
        self.parts = parts

    def _variance(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*(p.diagonal() for p in self.parts)), dim=-2)

    def _dense(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*(p.to_dense() for p in self.parts)), dim=-3)

    def rows(self, index: slice) -> Tensor:
        rows = (part[..., index, :].to_dense() for part in self.parts)
        return torch.stack(torch.broadcast_tensors(*rows), dim=-3)


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _expanded(matrix: Any, shape: torch.Size) -> Any:
    """`expand` would build an operator, or make a view, even where it has nothing to do."""
    return matrix if matrix.shape == shape else matrix.expand(shape)


class _Covariance(LinearOperator):
    """With a source, it runs its constructor only when an operation needs more than that gives."""

    source: Source | None = None  # None in the operators that are derived from ours
    likelihood_unit: Tensor | None = None

    @classmethod
    def of(cls, source: Source) -> Self:
        operator = object.__new__(cls)
        operator.source = source
        return operator

    def __getattr__(self, name: str) -> Any:
        if self.source is None or not name.endswith(("tensor", "precise", "_args_memo", "_kwargs")):
            raise AttributeError(name)
        with self.source.as_when_made():
            self._build(self.source)
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        self._args  # noqa: B018  (builds it, so that a copy need not take the whole model)
        return {**vars(self), "source": None}

    @abstractmethod
    def _build(self, source: Source) -> None: ...

    @property
    def dtype(self) -> torch.dtype:
        return super().dtype if self.source is None else self.source.like.dtype

    @property
    def device(self) -> torch.device:
        return super().device if self.source is None else self.source.like.device

    def _size(self) -> torch.Size:
        return super()._size() if self.source is None else self.source.shape

    def _diagonal(self) -> Tensor:
        if self.source is None:
            return super()._diagonal()
        with self.source.as_when_made():
            return self.source.variance.to(self.dtype, copy=True).expand(self.shape[:-1])

    def to_dense(self) -> Tensor:
        if self.source is None:
            return super().to_dense()
        with self.source.as_when_made():
            return _expanded(self.source.dense.to(self.dtype), self.shape)

    def _getitem(self, rows: Any, columns: Any, *batch: Any) -> LinearOperator:
        source, cut = self.source, [not _is_whole(i) for i in (*batch, rows, columns)]
        if source is not None and sum(cut) == 1:
            with source.as_when_made():
                if cut[-2] and isinstance(rows, slice):
                    count = len(range(self.shape[-1])[rows])
                    if 0 < 2 * count < self.shape[-1] and count <= LARGEST_DENSE:
                        block = source.rows(rows).to(self.dtype)
                        return DenseLinearOperator(block.expand(*self.batch_shape, count, -1))
                elif isinstance(source, Stack) and isinstance(batch[-1], int):
                    return _expanded(source.parts[batch[-1]], self.shape[:-3] + self.shape[-2:])
        return super()._getitem(rows, columns, *batch)

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = cholesky(self.to_dense())
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)

    def __add__(self, other: Any) -> LinearOperator:
        if self.likelihood_unit is not None and isinstance(other, DiagLinearOperator):
            other = DiagLinearOperator(other.diagonal() * self.likelihood_unit)
        return super().__add__(other)


class _DenseCovariance(_Covariance, DenseLinearOperator):
    def _build(self, source: Source) -> None:
        DenseLinearOperator.__init__(self, self.to_dense())


class _Rounded(LinearOperator):
    """Rounds an operator to `result_dtype` only after its terms have cancelled."""

    def __init__(self, precise: LinearOperator, result_dtype: torch.dtype) -> None:
        super().__init__(precise, result_dtype=result_dtype)
        self.precise = precise

    @property
    def dtype(self) -> torch.dtype:
        return self._kwargs["result_dtype"]

    def _like(self, precise: LinearOperator) -> LinearOperator:
        return type(self)(precise, self.dtype)

    def _size(self) -> torch.Size:
        return self.precise.shape

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.precise._matmul(rhs.to(self.precise.dtype)).to(rhs.dtype)

    def _transpose_nonbatch(self) -> LinearOperator:
        return self._like(self.precise.mT)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return self._like(self.precise._expand_batch(batch_shape))

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._like(self.precise._getitem(*indices))

    def _diagonal(self) -> Tensor:
        return self.precise._diagonal().to(self.dtype)

    def to_dense(self) -> Tensor:
        return self.precise.to_dense().to(self.dtype)


class _LazyCovariance(_Covariance, _Rounded):
    def _build(self, source: Source) -> None:
        assert isinstance(source, Joint)
        _Rounded.__init__(self, source.lazy(), self.dtype)
