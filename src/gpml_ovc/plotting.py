"""Pictures of what a `GPML` learner has learnt. Needs the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. With several inputs, the
curves follow input `column` while the others stay at their typical values.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .gpml.learner import GPML
from .gpml.tasks import Tasks
from .ovc.arrays import ArrayLike

try:
    from matplotlib import pyplot
except ImportError as error:
    raise ImportError('Plotting needs matplotlib: pip install ".[plot]" in a clone.') from error

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_inducing_tasks(
    learner: GPML, column: int = 0, target: int = 0, ax: "Axes | None" = None
) -> "Axes":
    """The inducing tasks as curves."""
    ax, x = _axes(ax), _sweep(learner, column)
    curves = learner.inducing_tasks(x)[..., target]
    ax.plot(_array(x[:, column]), _array(curves.mT), linewidth=1.2)
    ax.set(title=f"{len(curves)} inducing tasks", xlabel=f"input {column}", ylabel="target")
    return ax


def plot_task_distances(learner: GPML, tasks: Tasks, ax: "Axes | None" = None) -> "Axes":
    """How far tasks lie from their nearest inducing task, beside how far from an average one."""
    ax, inducing = _axes(ax), learner.inducing_tasks
    distances = _array(inducing.distances_to(tasks))
    edges = np.linspace(0, np.quantile(distances, 0.9), 40).tolist()
    ax.hist(distances.ravel(), edges, density=True, color="0.8", label="any inducing task")
    ax.hist(
        distances.min(1), edges, density=True, histtype="step", linewidth=2, label="the nearest"
    )
    ax.set(title="Distance from a task", xlabel="mean squared difference", ylabel="density")
    ax.legend()
    return ax


def plot_prediction(
    learner: GPML,
    support_x: ArrayLike,
    support_y: ArrayLike,
    column: int = 0,
    target: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """A task's support, its predicted mean and the 90% interval of its targets."""
    ax, x = _axes(ax), _sweep(learner, column)
    seen_x, seen_y = learner.inducing_tasks.scaling.as_support(support_x, support_y)
    normal = learner.predict(seen_x, seen_y, x)
    mean, deviation = (_array(t.view(len(x), -1)[:, target]) for t in (normal.mean, normal.stddev))
    grid = _array(x[:, column])
    (line,) = ax.plot(grid, mean, label="mean")
    band = mean - 1.645 * deviation, mean + 1.645 * deviation
    ax.fill_between(
        grid, *band, color=line.get_color(), alpha=0.25, linewidth=0, label="90% interval"
    )
    ax.plot(_array(seen_x[:, column]), _array(seen_y[:, target]), "ko", label="support")
    ax.set(xlabel=f"input {column}", ylabel="target")
    ax.legend()
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _sweep(learner: GPML, column: int) -> Tensor:
    scaling, pivots = learner.inducing_tasks.scaling, learner.inducing_tasks.pivots
    seen = scaling.x_mean + scaling.x_scale * pivots
    x = seen.median(0).values.repeat(200, 1)
    low, high = seen[:, column].aminmax()
    x[:, column] = torch.linspace(low, high, len(x), dtype=x.dtype, device=x.device)
    return x


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
