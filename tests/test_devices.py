"""What makes the one code path right and fast on a GPU, checked on any device."""

from functools import partial

import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from gpytorch.kernels import PolynomialKernel
from gpytorch.likelihoods import BernoulliLikelihood, StudentTLikelihood
from torch.utils._python_dispatch import TorchDispatchMode

from gpml_ovc import (
    LevelSetLookahead,
    LogPoissonLikelihood,
    LookaheadThompsonSampling,
    OnlineVariationalGP,
    TrustRegion,
    maximize,
    qOnlineIntegratedVariance,
    qOnlineKnowledgeGradient,
    qOnlineLookahead,
)
from gpml_ovc.acquisition import tools

from .cases import UserGP, assert_moments, data, online_gp, rand
from .devices import count_operations, count_waits, largest_tensor, no_stray_devices

ACQUISITIONS = {  # each with its number of auxiliary points
    "KG": (lambda gp: qOnlineKnowledgeGradient(gp, 8), 8),
    "two steps": (lambda gp: qOnlineLookahead(gp, num_fantasies=[3, 2]), 9),
    "integrated variance": (lambda gp: qOnlineIntegratedVariance(gp, rand(50, 2)), 0),
    "level set": (lambda gp: LevelSetLookahead(gp, rand(50, 2), 0.5), 0),
    "log EI": (lambda gp: qLogExpectedImprovement(gp, 1.0), 0),
}


def box():
    return torch.stack([0 * rand(2), 1 + 0 * rand(2)])


def evaluation(name, size, restarts, q, is_labels=False):
    x, y = data(300)
    gp = (
        online_gp(x, y > 0.5, likelihood=BernoulliLikelihood(), inducing_points=size)
        if is_labels
        else online_gp(x, y, inducing_points=size)
    )
    build, auxiliary = ACQUISITIONS[name]
    function, X = build(gp), rand(restarts, q + auxiliary, 2).requires_grad_()
    function(X)
    return lambda: torch.autograd.grad(function(X).sum(), X)


@pytest.mark.parametrize("is_labels", [False, True])
@pytest.mark.parametrize("name", ACQUISITIONS)
def test_an_evaluation_costs_the_same_few_waits_and_launches_at_any_size(name, is_labels):
    small, large = evaluation(name, 8, 2, 2, is_labels), evaluation(name, 128, 50, 7, is_labels)
    assert count_waits(small) == count_waits(large) <= 10
    assert count_operations(large) < 1.3 * count_operations(small)


def test_conditioning_waits_a_fixed_number_of_times():
    def waits(size, restarts, q):
        gp, x = online_gp(*data(300), inducing_points=size), rand(restarts, q, 2)
        gp.posterior(x[0, :1])
        return count_waits(lambda: gp.condition_on_observations(x, x[..., :1]))

    assert waits(8, 2, 2) == waits(128, 50, 9) <= 7


@pytest.mark.parametrize("interface", ["model", "strategy"])
@pytest.mark.parametrize(("rows", "most"), [(1, 8), (200, 25)])
@pytest.mark.parametrize("size", [8, 128])
def test_an_update_waits_a_bounded_number_of_times(interface, rows, most, size):
    model = (
        online_gp(*data(300), inducing_points=size)
        if interface == "model"
        else UserGP(rand(size, 2)).eval().variational_strategy.update(*data(300))
    )
    x, y = data(rows)
    with torch.no_grad():
        (model.posterior if interface == "model" else model)(x[:1])
    assert count_waits(lambda: model.update(x + 1, y)) <= most  # far enough to move points


@pytest.mark.parametrize(("count", "extra"), [(3, 1), (300, 3)])
def test_the_first_query_after_a_change_waits_a_little_more(count, extra):
    gp, x = online_gp(*data(300), inducing_points=32), rand(count, 2)
    first, second = (count_waits(lambda: gp.posterior(x).variance) for _ in range(2))
    assert first == second + extra


def test_a_decision_adds_few_waits_to_those_of_its_evaluations():
    kg, bounds = qOnlineKnowledgeGradient(online_gp(*data(100), inducing_points=16), 8), box()
    assert count_waits(lambda: maximize(kg, bounds, 3, 16, 64, max_steps=20)) < 3 * 21 + 50


@pytest.mark.parametrize("name", ["KG", "two steps"])
def test_raw_samples_are_evaluated_in_chunks_with_the_same_values(name, monkeypatch):
    build, auxiliary = ACQUISITIONS[name]
    function, X = build(online_gp(*data(100), inducing_points=16)), rand(40, 2 + auxiliary, 2)
    whole = function(X)
    launches = count_operations(lambda: function(X))
    monkeypatch.setattr(tools, "chunk_size", lambda _: 1000)
    torch.testing.assert_close(function(X), whole)
    assert count_operations(lambda: function(X)) > 5 * launches


LARGE_CALLS = {  # each with the number of rows from which it works in chunks
    "predict": (lambda gp, x: gp.posterior(x).variance, 40_000),
    "update": (lambda gp, x: gp.update(x, x[:, 0]), 10_000),
    "level set": (lambda gp, x: LevelSetLookahead(gp, x, 0.0).evaluate_pool(), 400),
    "pool KG": (lambda gp, x: qOnlineKnowledgeGradient(gp).evaluate_pool(x), 400),
    "KG": (lambda gp, x: qOnlineKnowledgeGradient(gp, 9)(x.view(-1, 10, 2)), 20_000),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_five_times_the_rows_make_no_tensor_twice_as_large(name, device):
    if device.type != "cpu":
        pytest.skip("a GPU's chunks are larger than these inputs")
    (call, rows), gp = LARGE_CALLS[name], online_gp(*data(300), inducing_points=64)
    few, many = (largest_tensor(partial(call, gp, rand(n, 2))) for n in (rows, 5 * rows))
    assert many < 2 * few


@pytest.mark.parametrize("likelihood", [None, LogPoissonLikelihood, StudentTLikelihood])
def test_no_tensor_is_made_off_the_inputs_device(likelihood):
    (x, y), bounds = data(400), box()
    y = y.exp().round()
    options = {"inducing_points": 12, "memory_size": 100, "half_life": 1000}
    gp = OnlineVariationalGP(x[:90], y[:90], likelihood=likelihood and likelihood(), **options)
    strategy, other = UserGP(x[:10]).eval(), OnlineVariationalGP(x[:0], y[:0]).to(x)
    with no_stray_devices():
        gp.fit(2).update(x[90:], y[90:]).fit(2).remove(x[-1], y[-1])
        gp.load_state_dict(gp.state_dict())
        gp.log_predictive(x, y), gp.predict(x), gp.posterior(x).rsample()
        for build, _ in ACQUISITIONS.values():
            maximize(build(gp), bounds, 2, 2, 8, max_steps=2)
        qOnlineKnowledgeGradient(gp).select_from_pool(x[:20], 2)
        LookaheadThompsonSampling(gp)(TrustRegion(bounds).update(x, y).candidates(gp, 600), 2)
        other.update(x[:9], y[:9])
        strategy.variational_strategy.update(x, y)
        assert strategy.get_fantasy_model(x[:2], y[:2])(x).mean.device == x.device


class ReducedPrecision(TorchDispatchMode):
    """TF32 as on a GPU: float32 operands of matrix products keep ten bits of their mantissas."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def rounded(value):
            if not torch.is_tensor(value) or value.dtype != torch.float32:
                return value
            return (value.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            args = [*args[:-2], *map(rounded, args[-2:])]
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["KG", "integrated variance", "level set", "two steps"])
def test_float32_under_tf32_chooses_as_float64_does(name):
    (x, y), (build, auxiliary) = data(2000, noise=1e-4), ACQUISITIONS[name]
    x, y, X = x.float(), y.float(), rand(200, 2 + auxiliary, 2).float()
    values = []
    for dtype in (torch.float64, torch.float32):
        torch.manual_seed(0)
        with ReducedPrecision():
            gp = OnlineVariationalGP(x[:500].to(dtype), y[:500].to(dtype), inducing_points=64)
            values.append(build(gp.update(x[500:], y[500:]))(X.to(dtype)))
    assert values[1].dtype == torch.float32
    assert values[0].argmax() == values[1].argmax()
    torch.testing.assert_close(values[1].double(), values[0], rtol=1e-4, atol=1e-7)


def test_a_float32_strategy_under_tf32_predicts_as_a_float64_one():
    (x, y), z = data(500), rand(20, 2).float()
    means = []
    for dtype in (torch.float64, torch.float32):
        model = UserGP(z.to(dtype), jitter_val=1e-6).eval()
        with ReducedPrecision(), torch.no_grad():
            model.variational_strategy.update(x, y)
            means.append(model(x.to(dtype)).mean.double())
    torch.testing.assert_close(*means, rtol=0, atol=1e-5)


@pytest.mark.parametrize("is_one_call", [True, False])
def test_autocast_reaches_neither_the_kernel_nor_the_state(is_one_call, device):
    class Model(UserGP):
        def forward(self, x):
            normal = super().forward(x)
            return normal if is_one_call else normal.add_jitter(0.0)

    z, (x, y) = rand(20, 2).float(), (t.float() for t in data(110))

    def stream(is_cast):
        model = Model(z)
        model.covar_module = PolynomialKernel(3).to(z)
        model.eval()
        for rows in torch.arange(110).split([100, 5, 5]):
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=is_cast):
                model(x[rows]).variance  # noqa: B018
                model.variational_strategy.update(x[rows], y[rows])
        return model(x)

    assert_moments(stream(True), stream(False), 1e-6)
