"""Reading a BoTorch sampler's standard normal draws, and replaying them."""

from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor


def standard_normal_draws(sampler: MCSampler, x: Tensor, num_outputs: int = 1) -> Tensor:
    """The `S x q x m` draws that a normal sampler uses for a posterior at `... x q x d` points."""
    size, shape = x.shape[-2], (*sampler.sample_shape, *[1] * (x.dim() - 2), x.shape[-2])
    if not size:
        return x.new_empty(sampler.sample_shape.numel(), 0, num_outputs)
    shape = shape if num_outputs == 1 else (*shape, num_outputs)
    if sampler.base_samples is None or sampler.base_samples.shape != shape:
        zeros = x.new_zeros(shape[1:])
        identity = DiagLinearOperator(x.new_ones(*shape[1 : x.dim() - 1], size * num_outputs))
        kind = MultivariateNormal if num_outputs == 1 else MultitaskMultivariateNormal
        sampler(GPyTorchPosterior(kind(zeros, identity)))
    return sampler.base_samples.to(x).view(shape[0], size, num_outputs)


class FixedDraws(MCSampler):
    """A sampler of `S x q` given draws, shared over the batch."""

    def __init__(self, draws: Tensor, batch_dims: int) -> None:
        super().__init__(draws.shape[:1], seed=0)
        self.draws = draws.view(len(draws), *[1] * batch_dims, -1)

    def forward(self, posterior: Posterior) -> Tensor:
        draws = self.draws.to(posterior.dtype).expand(
            self.sample_shape + posterior.base_sample_shape
        )
        return posterior.rsample_from_base_samples(self.sample_shape, draws)
