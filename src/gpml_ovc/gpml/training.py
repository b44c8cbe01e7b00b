"""The meta-training loop."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..progress import Progress
from . import residual
from .episodes import Episodes
from .meta import MetaModel
from .prediction import learn_tasks
from .tasks import TaskBatch

CHECK_EVERY = 100
NORMAL_90 = 1.6448536269514722


class DivergenceError(RuntimeError):
    """Training produced no usable weights."""


@dataclass(frozen=True)
class Schedule:
    """The arguments of `GPML.fit` that steer the optimiser."""

    steps: int
    max_seconds: float | None
    batch_size: int
    lr: float
    anneal: bool
    max_grad_norm: float | None
    patience: int | None
    progress: bool

    def rate(self, done: float) -> float:
        """A linear warm-up and decay, at the share `done` of training."""
        return self.lr * min((done + 0.002) / 0.03, (1 - done) / 0.7, 1) if self.anneal else self.lr


def predictions(model: MetaModel, episodes: Episodes, final: bool) -> tuple[Tensor, Tensor]:
    """Means and variances at the queries: as in training, or if `final` as `predict` finds them."""

    def moments(support: TaskBatch, x: Tensor) -> tuple[Tensor, Tensor]:
        if not model.method.residual:
            values = model.sampled_values(support, x, None)[0]
            return values, torch.ones_like(values)
        if not final:
            return model.moments(support, x)
        return residual.marginals(*learn_tasks(model, support, x), support)[:2]

    return model.in_chunks(moments, episodes.support, episodes.query.x)


@torch.no_grad()
def validation_loss(model: MetaModel, episodes: Episodes) -> float:
    """Lower is better. With the residual GP it scores accuracy and the error bars' shape."""
    mean, variance = predictions(model, episodes, final=False)
    query = episodes.query
    if not model.method.residual:
        return model.task_losses(mean, query).mean().item()
    squares, variance = (query.y - mean).square()[query.mask], variance[query.mask]
    return (
        squares.mean().log() + (squares / variance).mean().log() + variance.log().mean()
    ).item() / 4


@torch.no_grad()
def calibrate(
    model: MetaModel, episodes_with: Callable[[int], Episodes], shots: int, margin: float
) -> None:
    """Scale variances so that 90% intervals cover 90% of held-out queries at any support size."""
    table = model.residual_gp.calibration.fill_(1)
    found: dict[int, Tensor] = {}
    for count in sorted({k for k in (0, 1, 2, 3, 5, 8, 16, 32, shots) if k <= min(4 * shots, 64)}):
        support, query, _ = episodes = episodes_with(count)
        scored = query.mask & (support.mask.any(-1).sum(1) == count)[:, None, None]
        if not scored.any():
            break
        mean, variance = predictions(model, episodes, final=True)
        ratios = ((query.y - mean).square() / variance).where(scored, torch.nan).flatten(0, 1)
        found[count] = (
            (ratios.nanquantile(0.9, dim=0) / NORMAL_90**2).nan_to_num(1.0).clamp_min(1e-12)
        )
    for target, factors in enumerate(torch.stack(list(found.values())).log().mT):
        values = np.interp(np.arange(len(table)), list(found), factors.numpy(force=True))
        table[:, target] = table.new_tensor(values).exp() * margin


def make_step(model: MetaModel, max_grad_norm: float | None) -> Callable[[Episodes, float], bool]:
    """A function that takes one Adam step at a given rate, and says whether it could."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    excess = parameters[0].new_ones((), dtype=torch.float32)

    def step(episodes: Episodes, rate: float) -> bool:
        optimiser.zero_grad()
        try:
            model.training_loss(*episodes).backward()
        except NotPSDError:
            return False
        slopes = [p.grad for p in parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(slopes, foreach=True).item()
        if not math.isfinite(norm):
            return False
        # Fused Adam divides by this as it goes, which clips without another pass over the slopes.
        optimiser.grad_scale = excess.fill_(max(norm / (max_grad_norm or math.inf), 1))  # type: ignore[attr-defined]
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        return True

    return step


def train(
    model: MetaModel, batches: Iterator[Episodes], validation: Episodes, schedule: Schedule
) -> dict[str, float | str]:
    """Leave the model at its best validation loss, also after Ctrl-C. Returns how training went."""
    step = make_step(model, schedule.max_grad_norm)
    best_loss, best_step, best_state = math.inf, 0, deepcopy(model.state_dict())

    def check(count: int) -> float:
        nonlocal best_loss, best_step, best_state
        try:
            loss = validation_loss(model, validation)
        except NotPSDError:
            return math.nan
        if loss < best_loss:
            best_loss, best_step, best_state = loss, count, deepcopy(model.state_dict())
        return loss

    started, count, failures, outcome = time.monotonic(), 0, 0, "finished"
    first_loss = loss = check(0)
    try:
        with Progress("Meta-training", schedule.progress) as report:
            while True:
                elapsed = (time.monotonic() - started) / (schedule.max_seconds or math.inf)
                if (done := max(count / schedule.steps, elapsed)) >= 1:
                    break
                failures = 0 if step(next(batches), schedule.rate(done)) else failures + 1
                count += 1
                if count % (CHECK_EVERY if count > 4 * CHECK_EVERY else CHECK_EVERY // 4) == 0:
                    loss = check(count)
                report(best_loss, done)
                if failures >= 10 or not math.isfinite(loss):
                    outcome = "diverged"
                    break
                if schedule.patience is not None and count - best_step > max(
                    schedule.patience, best_step
                ):
                    outcome = "stopped early"
                    break
        loss = check(count)
    except KeyboardInterrupt:
        outcome = "interrupted"
    if outcome == "diverged" or (not best_step and not loss < first_loss + 5):
        message = (
            f"Meta-training diverged at step {count}. Lower lr or inner_lr, or check the network."
        )
        if not best_step:
            raise DivergenceError(message)
        warnings.warn(
            f"{message} The weights of step {best_step} were kept.", RuntimeWarning, stacklevel=4
        )
    model.load_state_dict(best_state)
    model.zero_grad()
    return {
        "steps": count,
        "best_step": best_step,
        "validation_loss": best_loss,
        "outcome": outcome,
    }
