"""Taking one output's share of a module that was built for several."""

from copy import deepcopy
from typing import Any

import torch
from botorch.models.transforms.outcome import Bilog, Log, OutcomeTransform, Power
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from gpytorch.priors import Prior
from torch import nn

from .defaults import default_likelihood


def for_output(module: Any, i: int, count: int) -> Any:
    """One output's own module: its entry in a list, its slice of a batched module, or a copy."""
    if isinstance(module, list | tuple):
        if len(module) != count:
            raise ValueError(
                f"Expected a module for each of {count} outputs, but got {len(module)}."
            )
        return (
            module[i]
            if all(other is not module[i] for other in module[:i])
            else deepcopy(module[i])
        )
    if not isinstance(module, nn.Module):
        return module
    if isinstance(module, OutcomeTransform):
        module = deepcopy(module)
        if isinstance(module, Log | Power | Bilog) and module._outputs is not None:
            applies, module._outputs = i in [j % count for j in module._outputs], None
            return module if applies else None
        return module.subset_output([i])
    if isinstance(module, MultitaskGaussianLikelihood) and not module.rank:
        likelihood, shared = default_likelihood(), module.noise if module.has_global_noise else 0.0
        own = module.task_noises[i] if module.has_task_noise else 0.0
        likelihood.noise = torch.as_tensor(shared + own).item()
        return likelihood.requires_grad_(any(p.requires_grad for p in module.parameters()))
    module = deepcopy(module)
    for part in module.modules():
        batch = getattr(part, "_batch_shape", getattr(part, "batch_shape", ()))
        if isinstance(part, FixedGaussianNoise) and part.noise.dim() == 2:
            part.noise = part.noise[i]
        elif isinstance(part, HomoskedasticNoise) and part.raw_noise.dim() == 2:
            part.raw_noise.data = part.raw_noise.data[i]
        elif batch == (count,) and not isinstance(part, Prior):
            for parameter in part.parameters(recurse=False):
                parameter.data = parameter.data[i]
            part.batch_shape = torch.Size()
    return module
