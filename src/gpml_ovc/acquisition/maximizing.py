"""A whole decision on the model's device."""

import torch
from botorch.acquisition import AcquisitionFunction, OneShotAcquisitionFunction, qKnowledgeGradient
from botorch.optim.initializers import gen_one_shot_kg_initial_conditions
from botorch.utils.sampling import draw_sobol_samples
from torch import Tensor

from ..ovc.arrays import ArrayLike, as_bounds, by_name
from .climbing import climb
from .knowledge_gradient import qOnlineKnowledgeGradient
from .tools import categorical_columns, column_names_of, in_batches, known_inputs


def maximize(
    acq_function: AcquisitionFunction,
    bounds: ArrayLike,
    q: int = 1,
    num_restarts: int = 10,
    raw_samples: int = 256,
    max_steps: int = 60,
) -> tuple[Tensor, Tensor]:
    """The best `q x d` candidates within a box, and their value, as from `optimize_acqf`.

    All restarts climb at once, in tensor operations, where `optimize_acqf` goes to SciPy at every
    step. Each fantasy of a `qOnlineKnowledgeGradient` also starts from its own best choice. For
    categories, fixed features or constraints on the inputs, use BoTorch's optimisers.

    Args:
        acq_function: Any differentiable acquisition function, ours or BoTorch's.
        bounds: The `2 x d` lower and upper bounds. Equal ones fix a column.
        q: How many candidates to choose together.
        num_restarts: How many of the raw samples to climb from.
        raw_samples: How many batches to try first.
        max_steps: The most evaluations of the restarts.
    """
    if min(q, num_restarts) < 1 or raw_samples < num_restarts:
        raise ValueError(
            f"Expected q ≥ 1 and raw_samples ≥ num_restarts ≥ 1, but got {q}, {raw_samples} and "
            f"{num_restarts}."
        )
    model = getattr(acq_function, "model", None)  # a wrapper may have none
    if getattr(acq_function, "_cat_dims", categorical_columns(model)):
        raise ValueError(
            "Expected continuous inputs, but the model has cat_dims, between whose codes a "
            "gradient would wander. Use botorch.optim.optimize_acqf_mixed."
        )
    like = next(acq_function.parameters(), None)
    box, size = as_bounds(by_name(bounds, column_names_of(model)), getattr(like, "device", None)), q
    box = box if isinstance(bounds, Tensor) or like is None else box.to(like)
    if isinstance(acq_function, OneShotAcquisitionFunction):
        size = acq_function.get_augmented_q_batch_size(q)
    with torch.no_grad():
        if isinstance(acq_function, qOnlineKnowledgeGradient) and acq_function._has_closed_form():
            starts = _kg_starts(acq_function, box, q, num_restarts, raw_samples)
        elif isinstance(acq_function, qKnowledgeGradient):
            with torch.enable_grad():
                starts = gen_one_shot_kg_initial_conditions(
                    acq_function, box, q, num_restarts, raw_samples
                )
        else:
            raw = draw_sobol_samples(box, raw_samples, size)
            starts = raw[_best(in_batches(acq_function, raw, 4096 * size), num_restarts)]
        # Each inner maximiser moves one fantasy's share of the value.
        flatness = box.new_full((size, 1), max(size - q, 1))
        flatness[:q] = 1
        points, values = climb(acq_function, starts, box, max_steps, flatness)
    best = values.argmax(0, keepdim=True)
    return points[best][0, :q], values[best][0]


def _best(values: Tensor, count: int) -> Tensor:
    return values.nan_to_num(-torch.inf).topk(min(count, len(values))).indices


def _kg_starts(
    kg: qOnlineKnowledgeGradient, box: Tensor, q: int, num_restarts: int, raw_samples: int
) -> Tensor:
    """The best raw batches, followed by each fantasy's choice among them and today's favourites."""
    raw, known = draw_sobol_samples(box, raw_samples, q), known_inputs(kg.model).to(box)
    pool = torch.cat([known.clamp(*box), raw.flatten(0, 1)])
    favourites = pool[_best(kg._current_values(pool), 8)].unsqueeze(-2)
    favourites, values = climb(lambda x: kg._current_values(x[:, 0]), favourites, box, 10)
    favourites = favourites[_best(values, 8)[::3], 0]
    # An eighth of the raw batches lie about the best, which a space-filling design would miss.
    near = raw[: raw_samples // 8]
    near.copy_((favourites[0] + 0.4 * (near - box.mean(0))).clamp(*box))

    def worth(x: Tensor) -> Tensor:
        return kg._average(x, kg._shared_values(x, favourites)[1].amax(-1))

    x = raw[_best(in_batches(worth, raw, kg._entries(q + 3, q + 3)), num_restarts)]
    return torch.cat([x, kg._first_choices(x, favourites)], dim=-2)
