import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from scipy.stats import multivariate_t
from torch import nn
from torch.func import functional_call
from torch.nn.functional import one_hot
from torch.testing import assert_close

from gpml_ovc import GPML, OnlineVariationalGP, Tasks, progress, qOnlineKnowledgeGradient
from gpml_ovc.gpml import inducing, novelty, residual
from gpml_ovc.gpml.episodes import Episodes, Protocol
from gpml_ovc.gpml.meta import MetaModel
from gpml_ovc.gpml.residual import Hyperparameters, Outputs
from gpml_ovc.gpml.tasks import TaskBatch
from gpml_ovc.gpml.training import DivergenceError, make_step

from . import cases
from .cases import assert_moments, moments, rand, randn


def waves(count, points):
    """Noisy cosines in raw units: `count x points x 1` inputs and targets."""
    x = 10 * rand(count, points, 1)
    y = (1 + 4 * rand(count, 1, 1)) * torch.cos(x + 3 * rand(count, 1, 1))
    return 1.7e9 + 3600 * x, 500 + 20 * (y + 0.1 * randn(count, points, 1))


def as_tasks(x, y):
    return Tasks.from_pairs(zip(x, y, strict=True))


def quick(*args, steps=5, **options):
    return GPML(*args, **options).fit(as_tasks(*waves(12, 9)), 4, steps=steps)


@pytest.fixture(scope="module")
def learner(request):
    cases.DEVICE = torch.device(request.config.getoption("--device"))
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return GPML(num_inducing_tasks=6).fit(as_tasks(*waves(300, 20)), shots=5, steps=500, seed=0)


def rmse(mean, y):
    return (mean.view_as(y) - y).square().mean().sqrt().item()


def coverage(normal, y):
    return ((normal.mean - y[..., 0]).abs() < 1.645 * normal.stddev).double().mean().item()


def mlp(inputs=1, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def spare():
    """A layer with no bias, and an activation that works in place."""
    hidden = nn.Linear(6, 5, bias=False), nn.SiLU(inplace=True)
    return nn.Sequential(nn.Linear(1, 6), nn.Tanh(), *hidden, nn.Linear(5, 1))


class Skip(nn.Module):
    """Not a plain stack of layers, so it runs under vmap."""

    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(1, 6), nn.LayerNorm(6), nn.Linear(7, 1)
        self.dropout = nn.Dropout()

    def forward(self, x):
        return self.head(torch.cat([x, self.dropout(self.norm(self.body(x).sin()))], -1)).squeeze(
            -1
        )


def by_the_paper(learner, x, y, query):
    """One task's prediction, with a separate GP solve for each weight."""
    model, method = learner.model, learner.method
    network, offsets = model.inducing_tasks.network, model.inducing_tasks.offsets

    def run(weights, inputs):
        pieces = zip(network.names, weights.split(network.sizes), network.shapes, strict=True)
        named = {name: piece.view(shape) for name, piece, shape in pieces}
        return functional_call(network.module, named, inputs).view(-1)

    weights = mean = network.mean()
    if len(offsets):
        strategy, kernel = model.initialiser.variational_strategy, model.initialiser.covar_module
        here, pivots = (
            torch.stack([run(mean + o, at) for o in offsets])
            for at in (x, model.inducing_tasks.pivots)
        )
        among = pivots if method.variant == "lite" else here
        among, across = (
            (among[:, None] - among).square().mean(-1),
            (here - y[:, 0]).square().mean(-1),
        )
        shifts = []
        for p, g in enumerate(model.group):
            s, scale = kernel.outputscale[g], 2 * kernel.base_kernel.lengthscale[g, 0, 0] ** 2
            K = s * torch.exp(-among / scale) + strategy.noise[g] * torch.eye(len(offsets)).to(x)
            shifts.append(s * torch.exp(-across / scale) @ torch.linalg.solve(K, offsets[:, p]))
        weights = mean + torch.stack(shifts)
    rates = list(zip(model.log_inner_lr.exp()[network.layers], network.sizes, strict=True))
    for _ in range(method.inner_steps):
        loss = (learner._loss or nn.functional.mse_loss)(run(weights, x)[:, None], y)
        (slope,) = torch.autograd.grad(loss, weights, create_graph=not method.first_order)
        weights = weights - torch.cat([rate.expand(size) for rate, size in rates]) * slope
    return run(weights, query)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variant": "lite"},
        {"num_inducing_tasks": 0, "inner_steps": 3},
        {"num_inducing_tasks": 0, "first_order": True, "loss": nn.SmoothL1Loss(beta=0.3)},
        {"num_inducing_tasks": 0, "network": spare, "task_weights": ["2", "4.bias"]},
        {"inner_steps": 0},
        {"inner_steps": 2, "first_order": True},
        {"hyperparameters": "layer"},
        {"hyperparameters": "weight"},
        {"loss": nn.SmoothL1Loss(beta=0.3)},
        {"network": lambda: None},
        {"network": lambda: None, "task_weights": ["3"]},
        {"network": Skip},
        {"network": Skip, "task_weights": ["head", "body.bias"]},
    ],
    ids=lambda options: str({k: getattr(v, "__name__", v) for k, v in options.items()}),
)
def test_predictions_and_meta_gradients_are_the_papers(options, device):
    settings = {"num_inducing_tasks": 3, "residual": False, "standardize": False, **options}
    network = settings.pop("network", mlp)()
    x, y = randn(3, 9, 1), randn(3, 9, 1)
    learner = GPML(network, **settings).fit(as_tasks(x, y), 4, steps=1)
    parameters = [p for p in learner.parameters() if p.requires_grad]
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)
    shots, padded = (2, 5, 4), y[:, :5].clone()
    for i, k in enumerate(shots):
        padded[i, k:] = torch.nan
    expected = torch.stack(
        [by_the_paper(learner, x[i, :k], y[i, :k], x[i, 5:]) for i, k in enumerate(shots)]
    )
    assert_close(learner.predict(x[:, :5], padded, x[:, 5:]).mean, expected)

    query = TaskBatch.of(x[:, 5:], y[:, 5:])
    ours = learner.model.training_loss(TaskBatch.of(x[:, :5], padded), query, None)
    theirs = (learner._loss or nn.functional.mse_loss)(expected[..., None], query.y)
    assert_close(
        *(torch.autograd.grad(v, parameters, materialize_grads=True) for v in (ours, theirs))
    )


def test_five_points_predict_a_new_task_with_honest_intervals(learner):
    x, y = waves(400, 25)
    normal = learner.predict(x[:, :5], y[:, :5], x[:, 5:])
    assert rmse(normal.mean, y[:, 5:]) < 4  # the noise is 2, and the targets vary by 45
    assert 0.86 < coverage(normal, y[:, 5:]) < 0.94
    for k in (0, 1, 2, 15):
        assert 0.8 < coverage(learner.predict(x[:, :k], y[:, :k], x[:, 15:]), y[:, 15:]) < 0.98


@pytest.mark.parametrize("options", [None, {"variant": "bayes"}, {"variant": "lite"}])
def test_a_result_ignores_padding_order_and_other_tasks(learner, options):
    learner, (x, y) = learner if options is None else quick(**options), waves(2, 9)
    y[0, 2:5] = torch.nan
    batch = moments(learner.predict(x[:, :5], y[:, :5], x[:, 5:]))
    alone = learner.predict(x[0, :2].flip(0), y[0, :2].flip(0), x[0, 5:])
    assert_moments(alone, tuple(m[0] for m in batch), 1e-6)
    assert_close(learner.predict(x[0, :2], y[0, :2], x[0, 5:6]).mean, alone.mean[:1])


@pytest.mark.parametrize("k", [0, 1, 5, 40])
def test_adapt_gives_the_same_prediction_as_a_model(learner, k):
    (x,), (y,) = waves(1, 50)
    gp = learner.adapt(x[:k], y[:k])
    assert type(gp) is OnlineVariationalGP
    expected = learner.predict(x[:k], y[:k], x[40:])
    assert_moments(gp.posterior(x[40:], observation_noise=True), expected, 1e-4)


def test_an_adapted_model_streams_fits_and_looks_ahead_with_its_network_frozen(learner):
    (x,), (y,) = waves(1, 400)
    gp = learner.adapt(x[:2], y[:2], inducing_points=32)
    weights = copy.deepcopy(gp.input_transform.state_dict())
    gp.update(x[2:300], y[2:300])
    assert rmse(gp.posterior(x[300:]).mean, y[300:]) < 2.5
    gp = pickle.loads(pickle.dumps(gp.fit()))
    assert rmse(gp.posterior(x[300:]).mean, y[300:]) < 2.5
    assert_close(gp.input_transform.state_dict(), weights)
    ours = qOnlineKnowledgeGradient(gp, 4)
    assert_close(ours(x[:5]), qKnowledgeGradient(gp, 4, ours.sampler)(x[:5]))


@pytest.mark.parametrize(
    "foreign",
    [
        lambda t: 500 + 60 * torch.sin(3.3 * t),
        lambda t: 900 + 30 * t,
        lambda t: 500 + 40 * (t - 5).abs().sqrt(),
    ],
)
def test_a_foreign_task_gets_wide_intervals_and_then_a_plain_gps_accuracy(learner, foreign):
    t = 10 * rand(60, 160, 1)
    x, y = 1.7e9 + 3600 * t, foreign(t) + 2 * randn(60, 160, 1)
    assert coverage(learner.predict(x[:, :6], y[:, :6], x[:, 60:]), y[:, 60:]) > 0.7
    x, y = x[0], y[0]
    plain = rmse(OnlineVariationalGP(x[:60], y[:60]).fit().posterior(x[60:]).mean, y[60:])
    streamed = learner.adapt(x[:6], y[:6]).update(x[6:60], y[6:60]).fit()
    for gp in (learner.adapt(x[:60], y[:60]), streamed):
        assert rmse(gp.posterior(x[60:]).mean, y[60:]) < 1.25 * plain


def test_twenty_tasks_do_not_overfit():
    learner = GPML().fit(as_tasks(*waves(20, 12)), shots=5, steps=600, patience=150)
    x, y = waves(200, 25)
    normal = learner.predict(x[:, :5], y[:, :5], x[:, 5:])
    assert rmse(normal.mean, y[:, 5:]) < 15
    assert coverage(normal, y[:, 5:]) > 0.78


def bowls(count, points):
    """One shape, at levels and scales that differ by orders of magnitude."""
    x = rand(count, points, 2)
    shape = (x - 0.3).square().sum(-1, keepdim=True) + 0.2 * torch.sin(5 * x[..., :1])
    scale = 10 ** (-2 * rand(count, 1, 1))
    return x, 3 * randn(count, 1, 1) + scale * (shape + 0.02 * randn(count, points, 1))


def test_a_few_long_tasks_teach_their_shape_whatever_their_units():
    learner = GPML().fit(as_tasks(*bowls(6, 150)), steps=200, lr=0.01)
    assert (learner.summary()["own_units"], learner.summary()["inducing_tasks"]) == (True, 0)
    x, y = bowls(100, 46)
    # The support's mean would score about 1. When the past misleads, plain GPs take over.
    for sign, most in ((1, 0.25), (-1, 0.75)):
        normal = through_a_file(learner).predict(x[:, :6], sign * y[:, :6], x[:, 6:])
        errors = (normal.mean - sign * y[:, 6:, 0]).square().mean(1).sqrt() / y.std((1, 2))
        assert errors.median() < most
        assert (normal.stddev.mean(1) / y.std((1, 2))).median() < 1
        assert coverage(normal, sign * y[:, 6:]) > 0.8
    gp = learner.adapt(x[0, :6], y[0, :6])
    expected = learner.predict(x[0, :6], y[0, :6], x[0, 6:])
    assert_moments(gp.posterior(x[0, 6:], observation_noise=True), expected, 1e-4)


def test_the_rivals_evidence_is_a_dense_student_t_density():
    x, y, values, features = (randn(1, 7, width) for width in (2, 1, 1, 3))
    mask = torch.ones_like(y, dtype=torch.bool)
    mask[0, 2] = False
    count, one = novelty.NUM_KERNELS, torch.ones_like(y[:, 0])
    stretch = rand(1, 1, 1, 2).expand(count, -1, -1, -1)
    kernels = Hyperparameters(*(0.1 + rand(count, 1, 1) for _ in range(5)), stretch)
    units = [(1.0, 0.0), (-1.0, 1.0), (0.01, 1.0)]
    scale, level = y.new_tensor(units).mT[..., None, None, None]
    support = Outputs(x, values, features)
    scores, _ = novelty._evidence(kernels, scale, level, 3 * one, support, y * mask, mask)

    x, y, values, features = (t[0, mask[0, :, 0]].cpu() for t in (x, y, values, features))
    trust, a, b, _, noise = (field[0].item() for field in kernels[:5])
    r = torch.cdist(*[x * stretch[0, 0].cpu()] * 2)
    A = a * features @ features.mT + b * (1 + r + r**2 / 3) * (-r).exp() + noise * torch.eye(6)
    for score, (s, c) in zip(scores[:, 0], units, strict=True):
        density = multivariate_t(s * trust * values[:, 0].numpy(), (s**2 * A + c).numpy(), df=3)
        assert score.item() - 3 * np.log(np.pi) == pytest.approx(density.logpdf(y[:, 0].numpy()))


@pytest.mark.parametrize("options", [{}, {"variant": "bayes"}])
def test_many_tasks_go_in_chunks_with_the_same_result(options, monkeypatch):
    learner, (x, y) = quick(**options), waves(7, 9)
    whole = learner.predict(x[:, :4], y[:, :4], x[:, 4:])
    monkeypatch.setattr(MetaModel, "chunk_size", lambda *_: 3)
    assert_moments(learner.predict(x[:, :4], y[:, :4], x[:, 4:]), whole, 1e-6)


def test_large_inducing_tasks_go_in_chunks_with_the_same_result(monkeypatch):
    tasks, x = quick(num_inducing_tasks=5).inducing_tasks, waves(1, 7)[0][0]
    whole = tasks(x)
    monkeypatch.setattr(inducing, "CHUNK_SIZE", 2 * tasks.offsets.shape[1])
    with torch.no_grad():
        assert_close(tasks(x), whole)


@pytest.mark.parametrize("shots", [0, 1, 4])
def test_the_residual_gps_marginals_and_their_gradients_are_the_dense_formulas(shots):
    x, values, features, y = (randn(2, 7, width) for width in (3, 2, 4, 2))
    hyper = Hyperparameters(*(0.1 + rand(2, 2) for _ in range(5)), 0.5 + rand(2, 2, 3))
    leaves = [tensor.requires_grad_() for tensor in (*hyper, values, features)]
    y[1, 0, 1] = torch.nan

    def dense(task, target):
        trust, a, b, c, noise, stretch = (field[task, target] for field in hyper)
        r = (((x[task, :, None] - x[task]) * stretch).square().sum(-1) + 1e-30).sqrt()
        K = a * features[task] @ features[task].mT + b * (1 + r + r**2 / 3) * (-r).exp() + c
        K, prior = K + noise * torch.eye(7).to(K), trust * values[task, :, target]
        seen = (~y[task, :shots, target].isnan()).nonzero()[:, 0]
        gain = torch.linalg.solve(K[seen][:, seen], K[seen, shots:]).mT
        mean = prior[shots:] + gain @ (y[task, :, target] - prior)[seen]
        return torch.stack([mean, (K[shots:, shots:] - gain @ K[seen, shots:]).diagonal()])

    def with_slopes(result):
        return result, torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)

    support = TaskBatch.of(x[:, :shots], y[:, :shots])
    ours = torch.stack(residual.marginals(hyper, Outputs(x, values, features), support)[:2], 1)
    expected = torch.stack([torch.stack([dense(i, j) for j in range(2)], -1) for i in range(2)])
    assert_close(with_slopes(ours), with_slopes(expected))


def test_a_prediction_in_small_units_has_no_floor_even_when_sliced():
    x, y = waves(12, 9)
    learner = GPML().fit(as_tasks(x, 1e-9 * y), 4, steps=1)
    normal = learner.predict(x[:, :4], 1e-9 * y[:, :4], x[:, 4:])
    expected = normal.covariance_matrix.diagonal(0, -2, -1)
    assert expected.max() < 1e-12
    for variance in (normal.variance[0], normal[0].variance, (normal * 2).variance[0] / 4):
        assert_close(variance, expected[0], atol=0, rtol=1e-7)


def test_adapted_models_share_nothing_and_notice_edits(learner):
    (x,), (y,) = waves(1, 9)
    first, second = (learner.adapt(x[:5], y[:5]) for _ in range(2))
    before = moments(first.posterior(x))
    assert not any(p.requires_grad for p in first.input_transform.parameters())
    assert all(p.requires_grad for p in first.covar_module.parameters())
    for parameter in first.parameters():
        parameter.data += 0.5
    assert not torch.allclose(first.posterior(x).mean[:, 0], before[0])
    for gp in (second, learner.adapt(x[:5], y[:5])):
        assert_moments(gp.posterior(x), before, 0)


def test_a_step_is_adam_on_clipped_gradients():
    model, (x, y) = quick(mlp()).model, randn(2, 5, 8, 1)
    twin = copy.deepcopy(model)
    halves = TaskBatch.of(x[:, :4], y[:, :4]), TaskBatch.of(x[:, 4:], y[:, 4:])
    episodes = Episodes(*halves, x.new_ones(5, dtype=torch.bool))
    step, optimiser = make_step(model, 0.01), torch.optim.Adam(twin.parameters(), 0.1, (0.9, 0.99))
    for _ in range(3):
        assert step(episodes, 0.1)
        optimiser.zero_grad()
        twin.training_loss(*episodes).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.01) > 0.01
        optimiser.step()
    assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("earliest", [False, True])
def test_episodes_draw_distinct_rows_evenly(earliest, device):
    sizes = (4, 7, 12)
    tasks = Tasks.from_pairs((range(n), range(n)) for n in sizes).to(device)
    chosen = torch.arange(3, device=device).repeat_interleave(4000)
    support, query, _ = Protocol((2, 2), 5, earliest).split(tasks, chosen)
    seen, asked = ((one_hot(b.x[..., 0].long(), 12) * b.mask).sum(1) for b in (support, query))
    assert (seen + asked).max() == 1
    for n, shots, queries in zip(sizes, seen.split(4000), asked.split(4000), strict=True):
        first = (torch.arange(n, device=device) < 2).double()
        chance = first if earliest else torch.full_like(first, 2 / n)
        expected = torch.stack([chance, (1 - chance) * min(5 / (n - 2), 1)])
        found = torch.stack([shots, queries]).double().mean(1)[:, :n]
        assert_close(found, expected, atol=0.03, rtol=0)


def test_several_targets_with_gaps():
    x, y = waves(20, 9)
    y = torch.cat([y, 1e-3 * y.square()], dim=-1)
    y[:, 1, 0] = y[:, 2, 1] = torch.nan
    learner = GPML(num_inducing_tasks=3).fit(as_tasks(x, y), (2, 4), steps=10)
    normal = learner.predict(x[0, :4], y[0, :4], x[0, 4:])
    posterior = learner.adapt(x[0, :4], y[0, :4]).posterior(x[0, 4:], observation_noise=True)
    assert_close(
        (posterior.mean, posterior.variance), (normal.mean, normal.variance), atol=1e-4, rtol=1e-6
    )


def test_a_classification_loss():
    x, threshold = randn(100, 16, 1), randn(100, 1, 1)
    y = (x > threshold).to(x)
    learner = GPML(loss=nn.BCEWithLogitsLoss(), residual=False, num_inducing_tasks=4)
    logits = (
        learner.fit(as_tasks(x[:80], y[:80]), 8, steps=200)
        .predict(x[80:, :8], y[80:, :8], x[80:, 8:])
        .mean
    )
    assert ((logits > 0) == y[80:, 8:, 0]).double().mean() > 0.85


def shop_frame(shops):
    days = pd.date_range("2024-03-01", periods=21)
    rows = [
        (f"shop {i}", day, sky, level + 5 * (day.day_of_week >= 5) + 3 * (sky == "sun"))
        for i, level in enumerate(np.random.default_rng(shops).normal(50, 10, shops))
        for day, sky in zip(days, np.random.default_rng(i).choice(["sun", "rain"], 21), strict=True)
    ]
    return pd.DataFrame(rows, columns=["shop", "day", "sky", "sold"]).sample(frac=1, random_state=0)


def through_a_file(learner):
    file, fresh = io.BytesIO(), GPML()
    torch.save(learner.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize("options", [{}, {"residual": False}, {"variant": "bayes"}])
@pytest.mark.parametrize("targets", [["y"], ["y", "z"]])
def test_ragged_tasks_in_one_frame_are_predicted_as_each_is_alone(options, targets):
    def frame(sizes):
        table = pd.DataFrame(rand(sum(sizes), 3).numpy(force=True), columns=["x", "y", "z"])
        return table.assign(task=np.repeat(np.arange(len(sizes)), sizes)).sample(
            frac=1, random_state=0
        )

    tasks = Tasks.from_frame(frame([12] * 30), task="task", x="x", y=targets)
    learner = GPML(num_inducing_tasks=3, **options).fit(tasks, steps=5).double()
    support, query = frame([0, 1, 4, 7, 5, 20, 3, 0]), frame([2, 3, 9, 15, 12, 1, 0, 3])
    alone = [learner.predict_frame(support[support.task == t], q) for t, q in query.groupby("task")]
    pd.testing.assert_frame_equal(
        learner.predict_frame(support, query), pd.concat(alone).loc[query.index], rtol=1e-7
    )


def test_forecasting_from_frames_also_after_saving():
    tasks = Tasks.from_frame(shop_frame(40), task="shop", x=["day", "sky"], y="sold")
    learner = GPML(num_inducing_tasks=4).fit(tasks, shots=3, support="earliest", steps=500)
    new = shop_frame(3)
    support, query = new[new.day < "2024-03-04"], new[new.day >= "2024-03-04"]
    result = learner.predict_frame(support, query.drop(columns="sold"))
    assert result.index.equals(query.index)
    assert (result["mean"] - query.sold).abs().mean() < 0.7
    assert ((result.lower < result["mean"]) & (result["mean"] < result.upper)).all()
    for twin in (
        through_a_file(learner),
        pickle.loads(pickle.dumps(learner)),
        copy.deepcopy(learner),
    ):
        pd.testing.assert_frame_equal(twin.predict_frame(support, query), result)
        assert twin.summary() == learner.summary()
    seen, asked = (frame[frame.shop == "shop 1"] for frame in (support, query))
    mean = learner.adapt(seen).posterior(learner.encode(asked)).mean[:, 0]
    assert mean.tolist() == pytest.approx(result["mean"][asked.index].tolist(), abs=1e-3)
    with pytest.raises(ValueError, match="one task, but column 'shop' names 3"):
        learner.adapt(support)
    with pytest.raises(TypeError, match=r"Use Tasks\.from_frame"):
        GPML().fit(new)
    with pytest.raises(ValueError, match=r"column 'sky', but row \d+ has 'snow'"):
        learner.predict_frame(support, query.assign(sky="snow"))
    with pytest.raises(ValueError, match=r"columns \['shop'\]"):
        learner.predict_frame(support, query.drop(columns="shop"))


def test_a_seed_repeats_a_run_on_endless_tasks_and_spares_the_global_state():
    tasks, (x, y) = Tasks.from_function(lambda: waves(256, 8)), waves(1, 8)
    state = torch.get_rng_state()
    means = [GPML().fit(tasks, 3, steps=3, seed=seed).predict(x, y, x).mean for seed in (1, 1, 2)]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(means[0], means[1])
    assert not torch.equal(means[0], means[2])


def test_ctrl_c_keeps_the_best_weights(monkeypatch):
    def interrupt(self, loss, done):
        self.steps += 1
        if self.steps == 60:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "__call__", interrupt)
    learner, (x, y) = quick(steps=1000), waves(1, 5)
    assert (learner.summary()["outcome"], learner.summary()["best_step"]) in {
        ("interrupted", 25),
        ("interrupted", 50),
    }
    assert learner.predict(x, y, x).mean.isfinite().all()


def test_a_diverging_fit_stops_with_a_message():
    with pytest.raises(DivergenceError, match="Lower lr"):
        GPML(residual=False).fit(as_tasks(*waves(12, 9)), 4, steps=200, lr=1e12)


def test_short_tasks_are_used_or_counted():
    x, y = waves(12, 9)
    pairs = [(a[:k], b[:k]) for a, b, k in zip(x, y, [1, 1, 2, 3] + [9] * 8, strict=True)]
    summary = GPML().fit(pairs, 5, steps=3).summary()
    assert (summary["tasks"], summary["tasks_skipped"]) == (10, 2)
    with pytest.raises(ValueError, match="at least 2 observed rows, but the largest, task 0"):
        GPML().fit(pairs[:2], 5)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (
            nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)),
            r"'1' \(BatchNorm1d\).*LayerNorm",
        ),
        (nn.Sequential(nn.Linear(1, 4), Centre(), nn.Linear(4, 1)), r"'1' \(Centre\)"),
        (mlp(outputs=2), "1 outputs per row"),
        (mlp(inputs=3), "takes n x 1 inputs"),
    ],
)
def test_an_unsuitable_network_is_named(network, message):
    with pytest.raises(ValueError, match=message):
        quick(network)


def test_bad_queries_are_named(learner):
    with pytest.raises(ValueError, match="query_x to be finite, but row 1"):
        learner.predict([1.0], [2.0], [1.0, np.nan])
    with pytest.raises(ValueError, match="inputs of the support to have 1 columns"):
        learner.predict([[1.0, 2.0]], [2.0], [1.0])
    with pytest.raises(RuntimeError, match="Call fit"):
        GPML().predict([1.0], [2.0], [1.0])


def test_inducing_tasks_are_functions_and_each_task_has_a_nearest(learner):
    x, y = waves(5, 7)
    index, distance = learner.nearest_inducing_task(as_tasks(x, y))
    for i in range(5):
        distances = torch.stack([(f(x[i]) - y[i]).square().mean() for f in learner.inducing_tasks])
        assert_close((distance[i], index[i]), tuple(distances.min(0)))


def test_a_saved_learner_of_format_1_loads():
    saved = torch.load(Path(__file__).parent / "fixtures/gpml_format_1.pt", weights_only=True)
    learner = GPML(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)))
    learner.load_state_dict(saved["state"])
    prediction = learner.predict(*saved["task"])
    torch.testing.assert_close(prediction.mean, saved["mean"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(prediction.variance, saved["variance"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"inner_steps": 1}, {"residual": False}])
def test_inference_mode_changes_no_prediction_and_spoils_none(options):
    learner, (x, y) = quick(**options), waves(1, 9)
    arguments = x[0, :5], y[0, :5], x[0, 5:]
    outside = learner.predict(*arguments)
    with torch.inference_mode():
        assert_moments(learner.predict(*(t.clone() for t in arguments)), outside, 0)
        assert outside.variance.min() > 0
    targets = y[0, 5:, 0].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda t: outside.log_prob(t) + t @ outside.variance, targets)
