"""Turning non-Gaussian rows into Gaussian sites, which the rest of the algebra can absorb."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import Normal

from .observer import Observer, spread_nodes
from .process import Prediction, Process
from .rows import Rows
from .search import Belief, Search
from .summary import Located, Summary


def _needs_sites(observer: Observer | None, rows: Rows) -> bool:
    return (
        observer is not None and rows.labels is not None and not rows.labels[..., 0].isnan().all()
    )


def against(observer: Observer | None, prediction: Prediction, rows: Rows) -> Rows:
    """The rows as Gaussian sites, found jointly given a prediction at them.

    Gaussian rows pass through.
    """
    if observer is None or not _needs_sites(observer, rows):
        return rows
    return Search(observer, Belief.of_prediction(prediction), rows).sites()


def condition(observer: Observer | None, process: Process, rows: Rows) -> tuple[Rows, Process]:
    """The rows as sites, and the process given them."""
    if not len(rows):
        return rows, process
    prediction = process.at_rows(rows)
    rows = against(observer, prediction, rows)
    return rows, process.condition(rows, prediction)


def against_summary(
    observer: Observer | None, summary: Summary, rows: Rows, located: Located | None = None
) -> Rows:
    """`against`, for any number of rows that a summary is to absorb."""
    if observer is None or not _needs_sites(observer, rows):
        return rows
    belief = Belief.of_summary(summary, located or summary.basis.locate(rows.x))
    return Search(observer, belief, rows).sites()


def _separately(observer: Observer, process: Process, rows: Rows) -> Search:
    """A batch of searches, one for each row as if it were the only one."""
    assert rows.labels is not None
    prediction = process.at_rows(rows)
    mean, variance, y = torch.broadcast_tensors(prediction.mean(), prediction.variance(), rows.y)
    labels = rows.labels.expand(*mean.shape, -1).unsqueeze(-2)
    alone = Rows(rows.x, y[..., None], y.new_full((1,), math.nan), labels)
    return Search(observer, Belief(mean[..., None], variance.sqrt()[..., None, None]), alone)


def guess(observer: Observer | None, process: Process, rows: Rows) -> Rows:
    """Rough sites, for judging how precise the rows are."""
    if observer is None or not _needs_sites(observer, rows):
        return rows
    found = _separately(observer, process, rows).sites()
    return replace(rows, y=found.y[..., 0], noise=found.noise[..., 0])


def log_predictive(observer: Observer, process: Process, rows: Rows) -> Tensor:
    """log ∫ p(y | f) q(f) df for each row, or NaN where its target is missing.

    Nodes spread over q miss a likelihood that is much narrower, as for a large count. So half of
    the nodes go where the row's own site puts f.
    """
    missing = rows.y.isnan()
    if missing.all():
        return rows.y
    assert rows.labels is not None
    labels = rows.labels.where(~missing.unsqueeze(-1), rows.labels[~missing][0])
    search = _separately(
        replace(observer, method="natural"), process, replace(rows, y=labels[..., 0], labels=labels)
    )
    found, (mean, root, _) = search.run(), search.belief
    q, tilted = Normal(mean, root[..., 0]), Normal(mean + found.q.shift, found.q.variance.sqrt())
    f, weights = map(
        torch.cat, zip(*(spread_nodes(n.mean, n.variance, 48) for n in (q, tilted)), strict=True)
    )
    share = q.log_prob(f) - torch.logaddexp(q.log_prob(f), tilted.log_prob(f))
    score = (weights.log() + share + observer.log_prob(f, search.labels)).logsumexp(0)
    return score[..., 0].masked_fill(missing, math.nan)
