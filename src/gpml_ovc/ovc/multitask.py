"""Conditioning through GPyTorch's `IndependentMultitaskVariationalStrategy`."""

from typing import Any, Self

from gpytorch.models import ApproximateGP
from gpytorch.variational import IndependentMultitaskVariationalStrategy
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .arrays import ArrayLike, as_inputs, as_tensor


class IndependentOutputsStrategy(IndependentMultitaskVariationalStrategy):
    """GPyTorch's wrapper for independent outputs, passing `n x m` targets on to our strategy."""

    def get_fantasy_model(
        self, inputs: ArrayLike, targets: ArrayLike, **keywords: Any
    ) -> ApproximateGP:
        return self._by_output("get_fantasy_model", inputs, targets, keywords)

    def update(self, inputs: ArrayLike, targets: ArrayLike, **keywords: Any) -> Self:
        self._by_output("update", inputs, targets, keywords)
        return self

    def _by_output(
        self, method: str, inputs: ArrayLike, targets: ArrayLike, keywords: dict[str, Any]
    ) -> Any:
        base = self.base_variational_strategy
        x = as_inputs(inputs, "inputs", base.inducing_points.shape[-1], base.inducing_points.device)
        y = as_tensor(targets, "targets", x.device)
        if y.shape[-2:] != (x.shape[-2], self.num_tasks):
            raise ValueError(
                f"Expected targets of shape ({x.shape[-2]}, {self.num_tasks}), with NaN for any "
                f"that are missing, but got {tuple(y.shape)}."
            )
        for name, values in keywords.items():
            if name != "likelihood" and values is not None:
                keywords[name] = as_tensor(values, name, x.device).expand_as(y).mT
        return getattr(base, method)(x if x.dim() == 2 else x.unsqueeze(-3), y.mT, **keywords)


def extend_wrappers_of(strategy: type) -> None:
    """Make a stock wrapper around such a strategy an `IndependentOutputsStrategy`.

    The stock wrapper refuses to condition and gives its base no say, yet swapping one name in a
    model has to be enough.
    """

    def on_registration(owner: nn.Module, name: str, module: nn.Module | None) -> None:
        if type(owner) is IndependentMultitaskVariationalStrategy and isinstance(module, strategy):
            owner.__class__ = IndependentOutputsStrategy

    register_module_module_registration_hook(on_registration)
