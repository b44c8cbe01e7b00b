"""Looking several decisions ahead."""

from collections.abc import Sequence
from typing import Any

from botorch.acquisition import qKnowledgeGradient, qMultiStepLookahead, qSimpleRegret
from botorch.models.model import Model
from torch import Tensor

from .tools import Mirror, as_pending, in_batches


class qOnlineLookahead(qMultiStepLookahead):
    """The expected best posterior mean after several rounds of observations, chosen adaptively.

    It is BoTorch's tree of fantasies on our nested conditioning, so its gradients are right and any
    likelihood works. Call `optimize_acqf` with the q that you want, as for the knowledge gradient.

    Args:
        model: Ours, or a stock one that `from_model` accepts.
        batch_sizes: The q of each later stage. The last stage is the final choice. By default 1.
        num_fantasies: The fantasies after each round of observations. Two rounds by default.
        options: The other arguments of `qMultiStepLookahead`.
    """

    def __init__(
        self,
        model: Model,
        batch_sizes: Sequence[int] | None = None,
        num_fantasies: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        if num_fantasies is None and "samplers" not in options:
            num_fantasies = [10, 5, 3, 3, 3][: 2 if batch_sizes is None else len(batch_sizes)]
        depth = len(options["samplers"] if num_fantasies is None else num_fantasies)
        batch_sizes = [1] * depth if batch_sizes is None else list(batch_sizes)
        if len(batch_sizes) != depth:
            raise ValueError(
                f"Expected a batch size for each of {depth} stages of fantasies, but got "
                f"{batch_sizes}."
            )
        if options.get("objective") is not None and "valfunc_cls" not in options:
            options |= {
                "valfunc_cls": [None] * depth + [qSimpleRegret],
                "inner_mc_samples": [None] * depth + [128],
            }
        mirror = Mirror(model)
        model = mirror.current()
        options["X_pending"] = as_pending(model, options.get("X_pending"))
        super().__init__(model, batch_sizes, num_fantasies and list(num_fantasies), **options)
        self._mirror = mirror

    @property
    def inner_sampler(self) -> Any:
        """That of the final stage, which BoTorch's initialiser reads."""
        return self.inner_samplers[-1]

    def forward(self, X: Tensor) -> Tensor:
        """The values of `b x (q + auxiliary points) x d` trees."""
        self._mirror.refresh(self)
        if X.dim() != 3:
            return super().forward(X)
        return in_batches(super().forward, X, 512 * X.shape[-2])


# `optimize_acqf` picks its initialiser by isinstance. The knowledge gradient's suits a tree too: it
# starts the last nine tenths of the auxiliary points, the leaves among them, at maxima of the mean.
qKnowledgeGradient.register(qOnlineLookahead)
