import copy
import gc
import io
import pickle
import weakref

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.exceptions import UnsupportedError
from botorch.models import MixedSingleTaskGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import ChainedOutcomeTransform, Log, Normalize, Standardize
from botorch.models.transforms.input import InputPerturbation, Log10, Warp
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP, OVCVariationalStrategy

from . import reference
from .cases import NOISE, assert_moments, data, modules, moments, online_gp, rand, randn, signal


def exact(gp, x, y, test, noise=NOISE):
    return reference.exact_gp(gp.covar_module, gp.mean_module, x, y, noise, test)


def streamed(n=400, **options):
    """A sparse model that has moved its points, holds exact rows and has archived others."""
    x, y = data(n)
    options = {"inducing_points": 16, "memory_size": 100, **options}
    gp = OnlineVariationalGP(10 * x[:50], 5 + 3 * y[:50], **options)
    for rows in torch.arange(50, n).split(25):
        gp.update(10 * x[rows], 5 + 3 * y[rows])
    return gp


@pytest.mark.parametrize("noise", [NOISE, 1e-6])
@pytest.mark.parametrize("first", [0, 1, 30, 100])
def test_it_is_the_exact_gp_while_the_data_fit(first, noise):
    (x, y), test = data(100, noise=noise), rand(6, 2)
    gp = online_gp(x[:first], y[:first], noise, inducing_points=100)
    for i in range(first, 100):
        gp.update(x[i], y[i])
    assert_moments(gp.posterior(test), exact(gp, x, y, test, noise))
    assert_close(gp.inducing_points, x)


@pytest.mark.parametrize("size", [1, 13, 300])
@pytest.mark.parametrize("known_noise", [False, True])
def test_with_fixed_points_any_stream_gives_batch_sgpr(size, known_noise):
    z, (x, y), test = rand(12, 2), data(300), rand(6, 2)
    noise = 0.01 + rand(300) if known_noise else None
    gp = online_gp(x[:0], y[:0], inducing_points=z, move_inducing_points=False, memory_size=64)
    for rows in torch.randperm(300).split(size):
        gp.update(x[rows], y[rows], None if noise is None else noise[rows])
    parts = gp.covar_module, gp.mean_module, z, x, y, NOISE if noise is None else noise
    assert_moments(gp.posterior(test), reference.sgpr(*parts, test))
    assert_close(gp.inducing_points, z)


def test_moving_points_follows_the_papers_recursion_with_the_newest_rows_exact():
    (x, y), test = data(100), rand(6, 2)
    x = x[x[:, 0].argsort()]
    gp = online_gp(x[:0], y[:0], inducing_points=x[:10], num_recent=4)
    kernel, mean, z, folded, moves = gp.covar_module, gp.mean_module, x[:10], 0, 0
    c, C = x.new_zeros(10), x.new_zeros(10, 10)
    for end in range(5, 101, 5):
        gp.update(x[end - 5 : end], y[end - 5 : end])
        due, new = end - gp.summary()["rows_exact"], gp.inducing_points
        P = reference.gram(kernel, new, z) @ torch.linalg.inv(reference.gram(kernel, z))
        more = (
            reference.sums(kernel, mean, new, x[folded:due], y[folded:due], NOISE)
            if due > folded
            else (0, 0)
        )
        moves += not torch.equal(new, z)
        c, C, z, folded = P @ c + more[0], P @ C @ P.mT + more[1], new, due
    assert moves > 3
    assert 4 <= 100 - folded < 8
    joint = reference.from_sums(kernel, mean, z, c, C, torch.cat([x[folded:], test]))
    assert_moments(gp.posterior(test), reference.condition(*joint, y[folded:], NOISE), 1e-6)


def test_a_time_axis_is_still_learnt_when_the_budget_is_full():
    t = torch.arange(1500).to(rand(1)).unsqueeze(-1)
    y = torch.sin(t[:, 0] / 15) + 0.05 * randn(1500)
    seconds = 1.7e9 + 60 * t
    gp, errors = OnlineVariationalGP(seconds[:150], y[:150], inducing_points=32).fit(), []
    for i in range(150, 1500):
        errors.append(gp.posterior(seconds[i]).mean.item() - y[i].item())
        gp.update(seconds[i], y[i])
    assert np.sqrt(np.mean(np.square(errors[-300:]))) < 0.12
    assert gp.inducing_points.max() > seconds[1200]


def test_pivot_weights_steer_the_points():
    x, y = data(600)
    steered = online_gp(x, y, inducing_points=20, pivot_weights=lambda _, f: (4 * f).exp())
    plain = online_gp(x, y, inducing_points=20)
    assert signal(steered.inducing_points).mean() > signal(plain.inducing_points).mean() + 0.3
    with pytest.raises(ValueError, match="pivot weights"):
        online_gp(x, y, inducing_points=20, pivot_weights=lambda _, f: f)


def test_conditioning_equals_dense_conditioning_also_nested_and_batched():
    gp, test = streamed(), 10 * rand(5, 2)
    x1, y1, x2, y2 = 10 * rand(3, 2, 2), randn(4, 3, 2), 10 * rand(4, 3, 1, 2), randn(6, 4, 3, 1)
    unit, noise = gp.outcome_transform.stdvs.item() ** 2, rand(3, 2)
    first = gp.condition_on_observations(x1, y1[..., None], noise=noise[..., None])
    second = first.condition_on_observations(X=x2, Y=y2[..., None])
    assert (first.batch_shape, second.batch_shape, gp.batch_shape) == ((4, 3), (6, 4, 3), ())
    assert type(second) is OnlineVariationalGP
    x = torch.cat([x1.expand(4, 3, 2, 2), x2, test.expand(4, 3, 5, 2)], dim=-2)
    y = torch.cat([y1.expand(6, 4, 3, 2), y2], dim=-1)
    noise = unit * torch.cat([noise, gp.likelihood.noise.expand(3, 1)], dim=-1)
    assert_moments(second.posterior(test), reference.condition(*moments(gp.posterior(x)), y, noise))


def test_conditioning_gradients_pass_finite_differences():
    gp = streamed(input_transform=Normalize(2))

    def predict(x, y, noise, test):
        once = gp.condition_on_observations(x, y, noise=noise)
        twice = once.fantasize(x + 1, SobolQMCNormalSampler(torch.Size([2]), seed=0))
        posterior = twice.posterior(test)
        return posterior.mean, posterior.variance

    inputs = 10 * rand(2, 2), randn(2, 1), rand(2, 1), 10 * rand(2, 2)
    assert torch.autograd.gradcheck(predict, [t.requires_grad_() for t in inputs])


def test_missing_targets_are_skipped_everywhere():
    (x, y), test = data(10), rand(4, 2)
    holes = y.clone()
    holes[[2, 7]] = torch.nan
    kept = ~holes.isnan()
    gp = online_gp(x[:5], holes[:5])
    expected = exact(gp, x[kept], y[kept], test)
    batched = gp.condition_on_observations(x[5:], torch.stack([holes[5:], y[5:]])[..., None])
    assert_moments(tuple(m[0] for m in moments(batched.posterior(test))), expected)
    assert_moments(gp.condition_on_observations(x[5:], holes[5:]).posterior(test), expected)
    assert_moments(gp.update(x[5:], holes[5:]).posterior(test), expected)
    assert (gp.summary()["rows_seen"], gp.summary()["rows_skipped"]) == (8, 2)


def test_fantasizing_nothing_keeps_the_posterior_and_the_right_batch():
    gp, test, sampler = streamed(), rand(4, 2), SobolQMCNormalSampler(torch.Size([2]))
    batched = gp.condition_on_observations(rand(3, 1, 2), randn(3, 1, 1))
    empty = batched.fantasize(rand(3, 0, 2), sampler, propagate_grads=True)
    assert empty.batch_shape == (2, 3)
    assert empty.posterior(test).mean.shape == (2, 3, 4, 1)
    assert_moments(empty.posterior(test), batched.posterior(test))


def test_noise_is_raw_in_update_and_transformed_in_botorchs_arguments():
    gp, (x, y), test = streamed(), data(3), rand(4, 2)
    unit = gp.outcome_transform.stdvs.item() ** 2
    conditioned = gp.condition_on_observations(x, y, noise=100 / unit)
    assert_moments(copy.deepcopy(gp).update(x, y, 100).posterior(test), conditioned.posterior(test))
    latent, noise = gp.posterior(test).variance, rand(4, 1)
    assert_close(gp.posterior(test, observation_noise=noise).variance, latent + unit * noise)
    assert_close(gp.posterior(test, observation_noise=noise[:1]).variance, latent + unit * noise[0])
    learnt = unit * gp.likelihood.noise
    assert_close(gp.posterior(test, [0], observation_noise=True).variance, latent + learnt)


TRANSFORMS = {
    "none": lambda: {"outcome_transform": None},
    "normalize": lambda: {"input_transform": Normalize(2)},
    "warp": lambda: {"input_transform": Warp(2, [0, 1], bounds=torch.tensor([[1.0, 1], [2, 2]]))},
    "one to many": lambda: {"input_transform": InputPerturbation(0.1 * torch.ones(3, 2))},
    "log": lambda: {"outcome_transform": Log()},
    "chain": lambda: {"outcome_transform": ChainedOutcomeTransform(a=Log(), b=Standardize(1))},
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("known_noise", [False, True])
def test_it_equals_single_task_gp_under_transforms(name, known_noise):
    (x, y), test = data(20), 1 + rand(3, 4, 2)
    arguments = x + 1, y.exp().unsqueeze(-1), 0.01 + rand(20, 1) if known_noise else None

    def build(kind):
        parts = {k: v for k, v in modules().items() if not (known_noise and k == "likelihood")}
        return kind(*arguments, **parts, **TRANSFORMS[name]())

    stock = build(SingleTaskGP)
    for gp in (OnlineVariationalGP.from_model(stock), build(OnlineVariationalGP)):
        for noisy in (False, True):
            actual, expected = (m.posterior(test, observation_noise=noisy) for m in (gp, stock))
            assert_close((actual.mean, actual.variance), (expected.mean, expected.variance))


def test_transforms_stay_frozen_while_streaming():
    gp = streamed(input_transform=Normalize(2))
    before = [copy.deepcopy(t.state_dict()) for t in (gp.input_transform, gp.outcome_transform)]
    gp.train().update(100 * rand(80, 2), 100 * randn(80)).posterior(rand(3, 2))
    assert_close([t.state_dict() for t in (gp.input_transform, gp.outcome_transform)], before)


def test_from_a_mixed_model():
    (x, y), test = data(30), rand(5, 2)
    x[:, 1], test[:, 1] = (3 * x[:, 1]).floor(), (3 * test[:, 1]).floor()
    stock = MixedSingleTaskGP(x, y.unsqueeze(-1), cat_dims=[1])
    assert_moments(OnlineVariationalGP.from_model(stock).posterior(test), stock.posterior(test))


@pytest.mark.filterwarnings("ignore:Using an .* transform")
@pytest.mark.parametrize(
    "strategy", [gpytorch.variational.VariationalStrategy, OVCVariationalStrategy]
)
def test_from_a_variational_model(strategy):
    (x, y), test = data(60), 5 * rand(5, 2)
    stock = SingleTaskVariationalGP(
        5 * x,
        7 * y.unsqueeze(-1),
        inducing_points=10,
        variational_strategy=strategy,
        input_transform=Normalize(2),
        outcome_transform=Standardize(1),
    )
    stock.posterior(test)
    for parameter in stock.model.variational_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if strategy is OVCVariationalStrategy:
        stock.model.variational_strategy.update(x[:3], y[:3], noise=0.1)
    gp = OnlineVariationalGP.from_model(stock.train().eval())
    assert_moments(gp.posterior(test), stock.posterior(test))
    assert_moments(copy.deepcopy(gp).posterior(test), stock.posterior(test))
    assert gp.update(5 * x, 7 * y).fit(5).posterior(test).mean.isfinite().all()


def test_from_model_names_what_it_cannot_convert():
    with pytest.raises(UnsupportedError, match="batch shape"):
        OnlineVariationalGP.from_model(SingleTaskGP(rand(3, 8, 2), randn(3, 8, 1)))


def test_an_edited_hyperparameter_takes_effect_and_spares_conditioned_models():
    (x, y), z, test = data(50), rand(10, 2), rand(5, 2)
    gp = online_gp(x, y, inducing_points=z, move_inducing_points=False)
    child, sibling = (gp.condition_on_observations(x[:2], y[:2]) for _ in range(2))
    before = moments(child.posterior(test))
    gp.covar_module.base_kernel.lengthscale = 0.2
    gp.likelihood.noise = 0.5
    expected = reference.sgpr(gp.covar_module, gp.mean_module, z, x, y, 0.5, test)
    assert_moments(gp.posterior(test), expected)
    gp.update(*data(5)).fit(3)
    sibling.covar_module.outputscale = 9.0
    assert not torch.allclose(sibling.posterior(test).mean[:, 0], before[0])
    assert_moments(child.posterior(test), before, 0)


def test_archived_rows_follow_a_change_of_noise_mean_or_scale():
    (x, y), z, test = data(600), rand(12, 2), rand(5, 2)
    gp = online_gp(x[:0], y[:0], inducing_points=z, move_inducing_points=False, memory_size=64)
    gp.update(x[:300], y[:300]).update(x[300:], y[300:], 0.2)
    gp.likelihood.noise, gp.covar_module.outputscale = 0.5, 3.0
    noise = torch.cat([0.5 + 0 * y[:300], 0.2 + 0 * y[300:]])
    parts = gp.covar_module, gp.mean_module, z, x, y, noise, test
    assert_moments(gp.posterior(test), reference.sgpr(*parts), 1e-6)
    gp.mean_module.constant = 0.6
    assert_moments(gp.posterior(test), reference.sgpr(*parts), 1e-6)


def test_setting_the_inducing_points_carries_the_posterior_over():
    (x, y), z, test = data(80), rand(14, 2), rand(5, 2)
    gp = online_gp(x, y, inducing_points=8, move_inducing_points=False)
    gp.inducing_points = z
    expected = reference.sgpr(gp.covar_module, gp.mean_module, z, x, y, NOISE, test)
    assert_moments(gp.posterior(test), expected)


def through_a_file(gp):
    file = io.BytesIO()
    torch.save(gp.state_dict(), file)
    file.seek(0)
    fresh = OnlineVariationalGP(*data(7), inducing_points=5)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


COPIES = [copy.deepcopy, lambda gp: pickle.loads(pickle.dumps(gp)), through_a_file]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_goes_on_exactly_like_the_original(duplicate):
    gp, (x, y), test = streamed().fit(5), data(200), 10 * rand(5, 2)
    gp.posterior(test.clone().requires_grad_()).mean.sum().backward()
    twin = duplicate(gp)
    assert twin.summary() == gp.summary()
    for model in (gp, twin):
        model.update(12 * x, y).fit(3)
    assert_moments(twin.posterior(test), gp.posterior(test))


@pytest.mark.parametrize("duplicate", [*COPIES, lambda gp: gp.train().eval()])
def test_a_conditioned_model_keeps_its_observations(duplicate):
    test, x = rand(5, 2), rand(3, 2, 2).requires_grad_()
    child = streamed().condition_on_observations(2 * x, randn(4, 3, 2, 1))
    expected = moments(child.posterior(test))
    assert_moments(duplicate(child).posterior(test), expected)


def test_a_conditioned_model_can_go_on_streaming():
    (x, y), test = data(12), rand(4, 2)
    gp = online_gp(x[:4], y[:4])
    child = gp.condition_on_observations(x[4:8], y[4:8]).update(x[8:], y[8:])
    assert_moments(child.posterior(test), exact(gp, x, y, test))
    assert_moments(gp.posterior(test), exact(gp, x[:4], y[:4], test))
    with pytest.raises(ValueError, match="batch shape"):
        gp.condition_on_observations(x[:2], randn(3, 2, 1)).update(x, y)


def test_a_failed_load_changes_nothing():
    gp, test = streamed(), rand(4, 2)
    before = moments(gp.posterior(test))
    with pytest.raises(ValueError, match="covar_module RBFKernel"):
        gp.load_state_dict(
            OnlineVariationalGP(*data(9), covar_module=gpytorch.kernels.RBFKernel()).state_dict()
        )
    damaged = OnlineVariationalGP(*data(9)).state_dict()
    del damaged["mean_module.raw_constant"]
    with pytest.raises(RuntimeError, match="mean_module"):
        gp.load_state_dict(damaged)
    with pytest.raises(ValueError, match="2 input columns"):
        gp.load_state_dict(OnlineVariationalGP(*data(9, d=3)).state_dict())
    assert_moments(gp.posterior(test), before, 0)


def test_changing_dtype_after_predicting():
    gp, test = streamed(), 10 * rand(5, 2)
    expected = moments(gp.posterior(test))
    single = gp.float().posterior(test.float())
    assert single.mean.dtype == gp.inducing_points.dtype == torch.float32
    assert_moments(single, tuple(m.float() for m in expected), 1e-4)
    assert_moments(gp.double().posterior(test), expected, 1e-4)


def test_state_made_in_inference_mode_can_be_differentiated_through():
    gp, test = streamed(), rand(3, 2).requires_grad_()
    with torch.inference_mode():
        gp.likelihood.noise = 0.3
        gp.update(*data(70)).update(*data(1))
    for _ in range(2):
        gp.posterior(test).variance.sum().backward()
    assert test.grad.abs().min() > 0


def test_dropped_fantasies_are_freed_without_the_garbage_collector():
    gp, sampler = streamed(), SobolQMCNormalSampler(torch.Size([4]))
    gc.disable()
    try:
        watched = [
            weakref.ref(gp.fantasize(rand(2, 2).requires_grad_(), sampler)) for _ in range(20)
        ]
        assert not any(ref() for ref in watched)
    finally:
        gc.enable()


def test_many_points_get_a_lazy_covariance_with_the_same_values():
    gp, test = streamed(), 10 * rand(300, 2)
    covariance = gp.posterior(test, observation_noise=True).distribution.lazy_covariance_matrix
    small = gp.posterior(test[:9], observation_noise=True)
    assert_close(covariance[:9, :9].to_dense(), moments(small)[1])
    assert_close(covariance.diagonal()[:9], small.variance[:, 0])
    assert gp.posterior(test).rsample(torch.Size([2])).shape == (2, 300, 1)


def test_log_predictive_is_a_density_over_raw_targets():
    x, y = data(30)
    gp = OnlineVariationalGP(x, y.exp(), outcome_transform=Log())
    grid = torch.linspace(1e-3, 40, 4000).to(x)
    density = gp.log_predictive(x[:1].expand(4000, 2), grid).exp()
    assert_close(torch.trapezoid(density, grid).item(), 1.0, atol=1e-3, rtol=0)
    mean = gp.posterior(x[:1], observation_noise=True).mean.item()
    assert_close(torch.trapezoid(density * grid, grid).item(), mean, atol=1e-3, rtol=0)


def test_arrays_frames_integers_and_flat_vectors_just_work():
    x, y = np.arange(24).reshape(12, 2) % 7, np.arange(12) % 5
    expected = OnlineVariationalGP(torch.tensor(x).double(), torch.tensor(y).double()[:, None])
    for gp in (
        OnlineVariationalGP(x, y),
        OnlineVariationalGP(x.tolist(), y.tolist()),
        OnlineVariationalGP(pd.DataFrame(x), pd.Series(y)),
        OnlineVariationalGP(torch.tensor(x), torch.tensor(y)),
    ):
        assert_moments(gp.posterior(x[::-1] + 0.5), expected.posterior(x[::-1] + 0.5))
    assert OnlineVariationalGP(x[:, 0], y).update(3, 1.5).posterior([1, 2]).mean.shape == (2, 1)


def test_reusing_a_buffer_does_not_reach_the_model():
    (x, y), test = data(10), rand(4, 2)
    gp = online_gp(x[:5], y[:5]).update(x[5:], y[5:])
    expected, posterior = exact(gp, x, y, test), gp.posterior(test)
    x.zero_(), y.zero_(), test.zero_()
    assert_moments(posterior, expected)
    assert_moments(copy.deepcopy(gp).posterior(test), gp.posterior(test))


def with_entry(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


BAD = {
    "X to be finite, but row 2": lambda x, y: (with_entry(x, (2, 1), torch.nan), y),
    "X to be finite, but row 0": lambda x, y: (with_entry(x, (0, 0), torch.inf), y),
    "Y to be finite, but row 3": lambda x, y: (x, with_entry(y, 3, -torch.inf)),
    "X to have 2 columns": lambda x, y: (x[:, :1], y),
    "Y to hold one value": lambda x, y: (x, y[:3]),
    r"got shape \(4, 2\)": lambda x, y: (x, x),
    "(Yvar|noise) to be finite and non-negative, but row 1": lambda x, y: (x, y, [1, -1, 1, 1]),
    "non-negative, but row 2": lambda x, y: (x, y, [1, 1, np.nan, 1]),
    "(Yvar|noise) to hold one value": lambda x, y: (x, y, [1, 1]),
    "array of numbers": lambda x, y: (x, ["a", "b", "c", "d"]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_changes_nothing(message):
    gp, arguments = streamed(), BAD[message](*data(4))
    before = gp.state_dict()
    calls = [gp.update, gp.condition_on_observations]
    for call in calls + [OnlineVariationalGP] * (
        "columns" not in message and "shape" not in message
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call(*arguments)
    assert_close(gp.update([], []).state_dict(), before, atol=0, rtol=0)


def test_values_outside_a_transforms_domain_are_refused():
    x, y = data(10)
    gp = OnlineVariationalGP(x, y.exp(), outcome_transform=Log(), input_transform=Log10([0]))
    with pytest.raises(ValueError, match=r"outcome transform, but row 1 is -1"):
        gp.update(x[:2], [1, -1])
    with pytest.raises(ValueError, match=r"transforms and mean, but row 1"):
        gp.update([[1, 1], [-1, 1]], [1, 1])
    assert gp.summary()["rows_seen"] == 10


def test_a_model_with_known_noise_asks_for_it():
    x, y = data(10)
    with pytest.raises(ValueError, match="Expected Yvar"):
        OnlineVariationalGP(x, y, 0.1).update(x, y)


@pytest.mark.parametrize("budget", [400, 24])
def test_zero_variances_are_floored_and_do_not_swamp_other_rows(budget):
    (x, y), test = data(300), rand(200, 2)
    noise = NOISE + 0 * y
    x[:60:2], noise[:60] = x[1:60:2], 0
    y[:60] = signal(x[:60])
    gp = OnlineVariationalGP(x, y, noise, inducing_points=budget).fit().update(x[:2], y[:2], 0)
    assert (gp.posterior(test).mean[:, 0] - signal(test)).square().mean().sqrt() < 0.06
    assert_close(gp.posterior(x[:2]).mean[:, 0], y[:2], atol=1e-3, rtol=0)


def test_gpytorchs_idioms_are_right_or_refused():
    gp, test = streamed(), rand(300, 2)
    for x in (test[:4], test):
        assert_moments(gp.likelihood(gp(x)), gp.posterior(x, observation_noise=True))
    with pytest.raises(RuntimeError, match=r"Call fit\(\)"):
        gp.train()(test)


def test_edits_to_plain_attributes_and_known_noise_take_effect():
    (x, y), test = data(20), rand(4, 2)
    gp = online_gp(x, y, train_Yvar=0.01, likelihood=None)
    gp.covar_module.base_kernel.nu, gp.likelihood.noise = 0.5, 5 + 0 * y
    assert_moments(gp.posterior(test), exact(gp, x, y, test, 5.0), 1e-6)


def test_a_kernel_that_builds_itself_on_first_use():
    kernel, test = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RFFKernel(20)), rand(4, 2)
    gp = OnlineVariationalGP(*data(20), covar_module=kernel).fit(3)
    assert_moments(copy.deepcopy(gp).posterior(test), gp.posterior(test))


def test_float32_covariances_over_many_points_keep_their_small_values():
    (x, y), test = data(200, d=1, noise=1e-6), rand(300, 1)
    gp = online_gp(x, y, 1e-6)
    single, double = (gp.posterior(t).distribution for t in (test.float(), test.float().double()))
    assert_close(single.covariance_matrix, double.covariance_matrix.float(), atol=1e-12, rtol=1e-5)
    assert_close(single.rsample(torch.Size([2000])).std(0), single.stddev, atol=0, rtol=0.1)
