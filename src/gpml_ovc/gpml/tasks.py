"""Collections of small related data sets."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ovc.arrays import ArrayLike, as_inputs, as_tensor, reject
from ..ovc.linalg import chunk_size
from ..ovc.pivoting import even_sample
from . import frames
from .batching import similar_sizes

if TYPE_CHECKING:
    import pandas as pd


class TaskBatch(NamedTuple):
    """Tasks padded to k points. Where `mask` is false y is zero, and x is some valid input."""

    x: Tensor  # T x k x d
    y: Tensor  # T x k x m
    mask: Tensor  # T x k x m

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "TaskBatch":
        """From targets that are NaN where they are missing."""
        mask = ~y.isnan()
        return cls(x, y.where(mask, 0.0), mask)

    def pack(self) -> Tensor:
        """One row per task: x, y and the mask of each point in turn."""
        return torch.cat([self.x, self.y, self.mask.to(self.x.dtype)], dim=-1).flatten(-2)

    @classmethod
    def unpack(cls, rows: Tensor, num_inputs: int, num_targets: int) -> "TaskBatch":
        sizes = [num_inputs, num_targets, num_targets]
        if rows.dim() != 2 or rows.shape[-1] % sum(sizes):
            raise ValueError(
                f"Expected one row per task with {sum(sizes)} numbers per point, but got shape "
                f"{tuple(rows.shape)}. Pass tasks.to_tensor(), or some of its rows."
            )
        x, y, mask = rows.unflatten(-1, (-1, sum(sizes))).split(sizes, dim=-1)
        return cls(x, y, mask > 0)

    def select(self, tasks: Tensor | slice) -> "TaskBatch":
        return TaskBatch(*(tensor[tasks] for tensor in self))


class Tasks:
    """Tasks with d inputs and m targets, each seen at its own points.

    Build them with `from_pairs`, `from_frame` or `from_function`. A position, or a name that is
    text, gives one task's `(x, y)`; a slice or a list of either gives more `Tasks`.

    Attributes:
        names: A label for each task: its position, or its value in the frame's task column.
        encoding: How a frame's columns became inputs, or None.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        sizes: Tensor,
        dtype: torch.dtype = torch.float64,
        names: Sequence[Hashable] | None = None,
        encoding: frames.Encoding | None = None,
    ) -> None:
        # x and y hold the rows of all tasks, one task after another.
        observed = ~y.isnan().all(-1)
        owners = torch.repeat_interleave(sizes)[observed]
        self.x, self.y, self.dtype = x[observed], y[observed], dtype
        self.sizes = torch.bincount(owners, minlength=len(sizes))
        self.starts = self.sizes.cumsum(0) - self.sizes
        self.names = list(range(len(sizes)) if names is None else names)
        self.encoding = encoding

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> "Tasks":
        """From `k x d` inputs and `k x m` targets for each task. Flat vectors are one column."""
        if hasattr(pairs, "columns"):
            raise TypeError(
                "Expected (x, y) pairs, but got a data frame. Use "
                "Tasks.from_frame(frame, task=..., x=..., y=...)."
            )
        xs: list[Tensor] = []
        ys: list[Tensor] = []
        is_single = True
        for i, (x, y) in enumerate(pairs):
            is_single &= isinstance(x, Tensor) and x.dtype == torch.float32
            like = (xs[0], ys[0]) if xs else None
            x, y = as_points(x, y, f" of task {i}", like)
            if x.dim() != 2:
                raise ValueError(f"Expected k x d inputs, but task {i} has shape {tuple(x.shape)}.")
            xs.append(x.detach())
            ys.append(y.detach())
        if not xs:
            raise ValueError("Expected at least one (x, y) pair, but got none.")
        sizes = torch.tensor([len(x) for x in xs], device=xs[0].device)
        return cls(
            torch.cat(xs), torch.cat(ys), sizes, torch.float32 if is_single else torch.float64
        )

    @classmethod
    def from_frame(
        cls,
        frame: "pd.DataFrame",
        task: str,
        x: str | Sequence[str],
        y: str | Sequence[str],
        order_by: str | None = None,
    ) -> "Tasks":
        """From a long data frame with one row per observation.

        Args:
            frame: The data. Targets may be missing.
            task: The column that says which task a row belongs to.
            x: Input columns: numbers, dates or categories. Text that all reads as numbers is
                numeric, unless its dtype is "category".
            y: Target columns.
            order_by: The column that orders each task's rows, for forecasting. By default the
                first date among the inputs, or else the frame's own order.
        """
        inputs, targets = ([names] if isinstance(names, str) else list(names) for names in (x, y))
        encoding = frames.learn_encoding(frame, task, inputs, targets)
        frames.reject_rows(frame[task], frame[task].isna(), "a task", "Drop or fill that row.")
        codes, names = frame[task].factorize()
        order = frames.time_order(frame, encoding, order_by)
        order = order[np.argsort(codes[order], kind="stable")]
        arrays = frames.encode_inputs(frame, encoding), frames.encode_targets(frame, encoding)
        rows, values = (torch.from_numpy(array[order]) for array in arrays)
        return cls(
            rows,
            values,
            torch.from_numpy(np.bincount(codes)),
            names=names.tolist(),
            encoding=encoding,
        )

    @staticmethod
    def from_function(sample: Callable[[], tuple[ArrayLike, ArrayLike]]) -> "EndlessTasks":
        """Endless tasks. Each call returns one task's `(x, y)`, or `T x k x d` and `T x k x m`."""
        return EndlessTasks(sample)

    @property
    def num_inputs(self) -> int:
        """The number of inputs, d, after a frame's columns have been encoded."""
        return self.x.shape[-1]

    @property
    def num_targets(self) -> int:
        """The number of targets, m."""
        return self.y.shape[-1]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        sizes = self.sizes.tolist()
        return zip(
            self.x.to(self.dtype).split(sizes), self.y.to(self.dtype).split(sizes), strict=True
        )

    def __getitem__(
        self, index: int | str | slice | Sequence[int | str] | Tensor
    ) -> "tuple[Tensor, Tensor] | Tasks":
        chosen = torch.arange(len(self), device=self.sizes.device)[self._positions(index)]
        return self.subset(chosen) if chosen.dim() else next(iter(self.subset(chosen[None])))

    def _positions(self, index: Any) -> Any:
        if isinstance(index, list):
            return [self._positions(item) for item in index]
        if not isinstance(index, str):
            return index
        if index not in self.names:
            raise KeyError(f"Expected a task's name, such as {self.names[0]!r}, but got {index!r}.")
        return self.names.index(index)

    def __repr__(self) -> str:
        widths = f"d={self.num_inputs}, m={self.num_targets}"
        return f"Tasks({len(self)} tasks, {len(self.x)} rows, {widths})"

    def subset(self, chosen: Tensor) -> "Tasks":
        """The tasks at these positions."""
        sizes = self.sizes[chosen]
        shift = torch.repeat_interleave(self.starts[chosen] - (sizes.cumsum(0) - sizes), sizes)
        rows = shift + torch.arange(len(shift), device=shift.device)
        names = [self.names[i] for i in chosen.tolist()]
        return Tasks(self.x[rows], self.y[rows], sizes, self.dtype, names, self.encoding)

    def take(self, count: int) -> "Tasks":
        """Up to `count` tasks, spread evenly over the collection."""
        return self.subset(even_sample(len(self), count, self.sizes.device))

    def to(self, device: torch.device | str) -> "Tasks":
        """The same tasks on another device."""
        x, y, sizes = (tensor.to(device) for tensor in (self.x, self.y, self.sizes))
        return Tasks(x, y, sizes, self.dtype, self.names, self.encoding)

    def gather(self, chosen: Tensor, positions: Tensor, valid: Tensor) -> TaskBatch:
        """The points at `T x k` positions within the chosen tasks, masked where not `valid`."""
        rows = (self.starts[chosen, None] + positions * valid).clamp_max(max(len(self.x) - 1, 0))
        return TaskBatch.of(self.x[rows], self.y[rows].where(valid.unsqueeze(-1), torch.nan))

    def padded(self, chosen: Sequence[int] | None = None) -> TaskBatch:
        """All points of all tasks, or of those at some positions, in float64."""
        index = self.sizes.new_tensor(range(len(self)) if chosen is None else chosen)
        sizes = self.sizes[index]
        positions = torch.arange(int(sizes.max()), device=sizes.device)
        return self.gather(index, positions, positions < sizes[:, None])

    def map(self, function: Callable[[TaskBatch], Tensor], width: int, least: int = 1) -> Tensor:
        """A function's result for each task, from a few tasks at a time.

        It needs about `width` numbers for each point, and for no fewer than `least` points a task.
        """
        sizes = ([max(size, least)] for size in self.sizes.tolist())
        groups = list(similar_sizes(sizes, chunk_size(self.x) // max(width, 1)))
        order = self.sizes.new_tensor([position for group in groups for position in group])
        return torch.cat([function(self.padded(group)) for group in groups])[order.argsort()]

    def to_tensor(self) -> Tensor:
        """One row per task, as the input of a model with an `InducingTaskStrategy`."""
        return self.padded().pack().to(self.dtype)


class EndlessTasks:
    """Tasks drawn afresh from a function."""

    def __init__(self, sample: Callable[[], tuple[ArrayLike, ArrayLike]]) -> None:
        self.sample = sample

    def take(self, count: int) -> Tasks:
        """At least `count` new tasks."""
        first = self.sample()
        if np.ndim(first[0]) < 3:
            return Tasks.from_pairs([first, *(self.sample() for _ in range(count - 1))])
        draws = [first, *(self.sample() for _ in range((count - 1) // len(first[0])))]
        xs, ys = zip(*(as_points(x, y, " of the sampled tasks") for x, y in draws), strict=True)
        sizes = torch.cat([x.new_full((len(x),), x.shape[1], dtype=torch.long) for x in xs])
        x, y = (torch.cat([part.flatten(0, 1) for part in parts]) for parts in (xs, ys))
        is_single = isinstance(first[0], Tensor) and first[0].dtype == torch.float32
        return Tasks(x, y, sizes, torch.float32 if is_single else torch.float64)


def as_points(
    x: ArrayLike, y: ArrayLike, owner: str, like: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Checked `... x k x d` inputs and `... x k x m` targets, as wide as those in `like`."""
    width, device = (None, None) if like is None else (like[0].shape[-1], like[0].device)
    x = as_inputs(x, f"the inputs{owner}", width, device)
    y = as_tensor(y, f"the targets{owner}", x.device)
    shape = tuple(y.shape)
    if y.dim() < x.dim() and y.numel() == x.shape[:-1].numel():
        y = y.reshape(*x.shape[:-1], 1 if y.numel() or like is None else like[1].shape[-1])
    if y.shape[:-1] != x.shape[:-1] or (like is not None and y.shape[-1] != like[1].shape[-1]):
        columns = "m" if like is None else like[1].shape[-1]
        raise ValueError(
            f"Expected the targets{owner} to have a row for each of the inputs, which have shape "
            f"{tuple(x.shape)}, and {columns} columns, but got shape {shape}."
        )
    reject(y.isinf().any(-1), f"the targets{owner}", "finite", y, "Use NaN to skip one.")
    return x, y
