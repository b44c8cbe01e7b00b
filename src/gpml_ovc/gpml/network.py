"""Running one network with many sets of weights at once."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

Weights = list[Tensor]
"""For each of a network's task parameters, `T x ...` values."""


class FourierFeatures(nn.Module):
    """The inputs, followed by small sinusoids of them, from which fine detail is quick to learn."""

    frequencies: Tensor

    def __init__(self, num_inputs: int, count: int, cutoff: float) -> None:
        super().__init__()
        scales = torch.logspace(-1, 4, count, base=2) / math.sqrt(num_inputs)
        self.register_buffer("frequencies", torch.randn(num_inputs, count) * scales)
        excess = self.frequencies.norm(dim=0) / cutoff
        self.log_gain = nn.Parameter((0.5 / (1 + excess**3)).log())

    def forward(self, x: Tensor) -> Tensor:
        columns, gains = self.factors(x)
        return columns * gains

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Columns that no parameter affects, and the gain on each."""
        angles = x @ self.frequencies
        gains = torch.cat([x.new_zeros(x.shape[-1]), self.log_gain, self.log_gain]).exp()
        return torch.cat([x, angles.sin(), angles.cos()], dim=-1), gains


def default_network(num_inputs: int, num_targets: int, num_rows: float = 0) -> nn.Module:
    """A small MLP. Detail finer than `num_rows` observations could support starts out muted."""
    cutoff = max(num_rows / 500, 1) ** (1 / num_inputs)
    width, count = 48, 32
    first = nn.Linear(num_inputs + 2 * count, width)
    with torch.no_grad():
        first.weight[:, :num_inputs].normal_(std=1 / math.sqrt(num_inputs))
        first.bias.normal_()
    hidden = nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(
        FourierFeatures(num_inputs, count, 1.5 * cutoff),
        first,
        *hidden,
        nn.Linear(width, num_targets),
    )


_ROWWISE = (
    *(FourierFeatures, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU),
    *(nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid),
)


def _for_each(matrix: Tensor, count: int) -> Tensor:
    return matrix if matrix.dim() == 3 else matrix.expand(count, -1, -1)


class TaskNetwork(nn.Module):
    """A copy of a network, some of whose weights differ from task to task.

    Args:
        network: Maps `n x d` inputs to `n x m` outputs. It always runs in eval mode.
        task_weights: Names of the parameters or submodules that differ. By default all that train.
    """

    def __init__(self, network: nn.Module, task_weights: Sequence[str] | None = None) -> None:
        super().__init__()
        self.module = deepcopy(network).eval()
        trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if isinstance(next(self.module.children(), None), FourierFeatures):
            del trainable["0.log_gain"]  # shared, so that inputs are expanded once for all tasks
        self.names = list(trainable)
        if task_weights is not None:
            stems = [task_weights] if isinstance(task_weights, str) else task_weights
            groups = [[n for n in trainable if f"{n}.".startswith(f"{stem}.")] for stem in stems]
            self.names = [name for name in trainable if any(name in group for group in groups)]
            self.names = self.names if all(groups) else []
        if not self.names:
            raise ValueError(
                f"Expected task_weights to name trainable parameters among {list(trainable)}, but "
                f"got {task_weights}."
            )
        self.shapes = [trainable[name].shape for name in self.names]
        self.sizes = [shape.numel() for shape in self.shapes]
        owners = [name.rpartition(".")[0] for name in self.names]
        self.layers = [list(dict.fromkeys(owners)).index(owner) for owner in owners]
        self.width = max(max(p.shape[:1], default=1) for p in trainable.values())  # of an output
        layers = list(self.module) if type(self.module) is nn.Sequential else []
        self._is_mlp = bool(layers) and all(type(m) in (nn.Linear, *_ROWWISE) for m in layers)
        self._is_mlp &= all(name.endswith((".weight", ".bias")) for name in self.names)
        self._is_mlp &= sum(type(m) is nn.Linear for m in layers) == sum(
            type(m) is nn.Linear for m in set(layers)
        )

    @property
    def is_mlp(self) -> bool:
        """Whether it is a plain stack of distinct linear layers and activations."""
        return self._is_mlp

    def train(self, mode: bool = True) -> "TaskNetwork":
        return super().train(False)

    def shared(self, count: int) -> Weights:
        """The task weights as they stand in the network, for so many tasks."""
        return [weight.expand(count, *weight.shape) for weight in self._task_parameters()]

    def mean(self) -> Tensor:
        """The same, as one vector."""
        return torch.cat([weight.flatten() for weight in self._task_parameters()])

    def _task_parameters(self) -> Weights:
        return [attrgetter(name)(self.module) for name in self.names]

    def split(self, vectors: Tensor) -> Weights:
        """`T x P` vectors, cut into parameters."""
        pieces = zip(vectors.split(self.sizes, dim=-1), self.shapes, strict=True)
        return [p if len(shape) == 1 else p.view(len(vectors), *shape) for p, shape in pieces]

    def forward(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs and features, at `T x n x d` inputs or shared `n x d` ones.

        The features are what enters the last linear layer, or the outputs if there is none.
        """
        named = dict(zip(self.names, weights, strict=True))
        if self._is_mlp:
            return self._run_mlp(named, x, len(weights[0]))
        return vmap(self._run_one, in_dims=(0, 0 if x.dim() == 3 else None))(named, x)

    def _run_mlp(self, named: dict[str, Tensor], x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        # The same as `_run_one` under vmap, without its overhead on every operation.
        layers = list(self.module._modules.items())
        first = layers[0][1]
        if isinstance(first, FourierFeatures) and x.dim() == 2 and torch.is_grad_enabled():
            # With the gains in the next weights, no task needs a gradient in the shared columns.
            (x, gains), layers = first.factors(x), layers[1:]
            weight = named.get("1.weight", self.module.get_parameter("1.weight"))
            named = {**named, "1.weight": weight * gains}
        features = x
        for name, layer in layers:
            assert layer is not None
            if not isinstance(layer, nn.Linear):
                x = layer.forward(x)
                continue
            features = _for_each(x, count)
            weight = _for_each(named.get(f"{name}.weight", layer.weight), count).mT
            bias = named.get(f"{name}.bias", layer.bias)
            x = (
                features @ weight
                if bias is None
                else torch.baddbmm(bias.unsqueeze(-2), features, weight)
            )
        return x, features

    def first_step(
        self,
        x: Tensor,
        losses: Callable[[Tensor], Tensor],
        rates: Sequence[Tensor],
        second_order: bool,
    ) -> Weights:
        """For an MLP, each task's weights after a gradient step from the shared ones.

        A linear layer's slope is δᵀ h, where h are its inputs and δ the slope in its outputs. So
        the passes that find δ, and their derivatives, need no matrix for each task.

        Args:
            x: `T x k x d` inputs.
            losses: Maps the outputs there to each task's loss.
            rates: The factor on each layer's slope.
            second_order: Whether the slopes are differentiable.
        """
        inputs, probes = {}, {}
        with torch.enable_grad():
            for name, layer in self.module._modules.items():
                assert layer is not None
                inputs[name], x = x, layer.forward(x)
                if isinstance(layer, nn.Linear):
                    probes[name] = torch.zeros_like(x, requires_grad=True)
                    x = x + probes[name]
            slopes = torch.autograd.grad(
                losses(x).sum(), [*probes.values()], create_graph=second_order
            )
        deltas = dict(zip(probes, slopes, strict=True))
        weights = []
        for name, index, weight in zip(
            self.names, self.layers, self._task_parameters(), strict=True
        ):
            owner, _, kind = name.partition(".")
            step, h = rates[index] * deltas[owner], inputs[owner]
            if kind == "bias":
                weights.append(weight + step.sum(1))
            else:  # in the memory layout that its gradient will have
                h = h if second_order else h.detach()
                weights.append(torch.baddbmm(weight.mT, h.mT, step).mT)
        return weights

    def _run_one(self, named: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        linears = (m for m in self.module.modules() if isinstance(m, nn.Linear))
        hooks = [m.register_forward_pre_hook(lambda _, args: seen.append(args[0])) for m in linears]
        try:
            output = functional_call(self.module, named, (x,))
        finally:
            for hook in hooks:
                hook.remove()
        output = output.unsqueeze(-1) if output.dim() == 1 else output
        return output, seen[-1] if seen and seen[-1].shape[:-1] == x.shape[:-1] else output

    @torch.no_grad()
    def check(self, x: Tensor, num_targets: int) -> None:
        """Refuse a network of the wrong width, or whose output for a row depends on other rows."""
        layers = {module: name or "the network" for name, module in self.module.named_modules()}
        coupled: list[nn.Module] = [
            m for m in layers if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        if not coupled:
            try:
                output = self(self.shared(1), x)[0]
            except RuntimeError as error:
                raise ValueError(
                    f"Expected a network that takes n x {x.shape[-1]} inputs and works under "
                    f"torch.func.vmap, but it raised: {error}"
                ) from error
            if output.shape[1:] != (len(x), num_targets):
                raise ValueError(
                    f"Expected the network to give {num_targets} outputs per row, one per target, "
                    f"but {len(x)} rows gave shape {tuple(output.shape[1:])}."
                )
            coupled = self._coupling_layers(x)
        if coupled:
            raise ValueError(
                f"Expected each row to be processed alone, but layer '{layers[coupled[0]]}' "
                f"({type(coupled[0]).__name__}) couples the rows of a batch, so a prediction would "
                "depend on the other queries. Use nn.LayerNorm in place of batch statistics."
            )

    def _coupling_layers(self, x: Tensor) -> list[nn.Module]:
        """Those whose output for the first row changes with other rows, in order of finishing."""
        calls: list[tuple[nn.Module, Tensor]] = []

        def record(module: nn.Module, _: object, output: object) -> None:
            if isinstance(output, Tensor) and output.shape[:1] == x.shape[:1]:
                calls.append((module, output[0].clone()))

        hooks = [module.register_forward_hook(record) for module in self.module.modules()]
        for others in (x[1:], x[:1].expand_as(x[1:])):
            self.module(torch.cat([x[:1], others]))
        for hook in hooks:
            hook.remove()
        pairs = zip(calls, calls[len(calls) // 2 :], strict=False)
        return [m for (m, a), (_, b) in pairs if not torch.allclose(a, b, rtol=1e-3, atol=1e-5)]
