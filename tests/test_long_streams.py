import copy
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import gpytorch
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from examples.sharded import shard
from gpml_ovc import OnlineVariationalGP
from gpml_ovc.models import base

from . import reference
from .cases import NOISE, assert_moments, data, moments, online_gp, rand, randn, signal

ROOT = Path(__file__).parent.parent


def pinned(x, y, z, **options):
    return online_gp(x, y, inducing_points=z, move_inducing_points=False, **options)


def sgpr(gp, x, y, test, noise=NOISE):
    return reference.sgpr(gp.covar_module, gp.mean_module, gp.inducing_points, x, y, noise, test)


def rmse(gp, x, truth):
    return (gp.posterior(x).mean[:, 0] - truth).square().mean().sqrt().item()


def test_poor_early_guesses_do_not_spoil_the_model():
    (x, y), test = data(6000), rand(300, 2)
    x[:40], y[:40] = 1e-3 * x[:40], signal(1e-3 * x[:40]) + 1e-3 * randn(40)
    gp = OnlineVariationalGP(x[:0], y[:0], memory_size=512, max_inducing_points=64)
    for rows in torch.arange(3000).split(40):
        gp.update(x[rows], y[rows])
    gp.fit()
    for rows in torch.arange(3000, 6000).split(40):
        gp.update(x[rows], y[rows])
    batch = OnlineVariationalGP(x, y, max_inducing_points=64).fit()
    assert rmse(gp.fit(), test, signal(test)) < 2 * rmse(batch, test, signal(test))


def test_the_default_kernel_suits_rough_and_smooth_signals():
    t = torch.arange(400).to(rand(1))
    for y, nu in ((randn(400).cumsum(0), 0.5), (torch.sin(t / 20) + 0.05 * randn(400), 2.5)):
        assert OnlineVariationalGP(t, y).fit().covar_module.base_kernel.nu == nu


def test_the_size_follows_the_signal_and_the_cap_is_reported():
    x, sizes = rand(1500, 1), []
    for frequency in (5, 200):
        gp = OnlineVariationalGP(x, torch.sin(frequency * x[:, 0]) + 0.1 * randn(1500)).fit()
        assert rmse(gp, x, torch.sin(frequency * x[:, 0])) < 0.04
        sizes.append(len(gp.inducing_points))
        assert not gp.summary()["cap_binds"]
    assert 3 * sizes[0] < sizes[1]
    for start in range(1, 5):
        gp.update(start + x, torch.sin(200 * (start + x[:, 0])))
    assert (gp.summary()["cap_binds"], len(gp.inducing_points)) == (True, 512)


@pytest.mark.parametrize("size", [1, 17, 200])
@pytest.mark.parametrize("budget", ["exact", "sparse"])
def test_half_life_weighs_rows_by_age_whatever_the_batching(size, budget):
    (x, y), z, test = data(200), rand(12, 2), rand(5, 2)
    options = {"half_life": 30, "memory_size": 32}
    gp = (
        online_gp(x[:0], y[:0], **options)
        if budget == "exact"
        else pinned(x[:0], y[:0], z, **options)
    )
    for rows in torch.arange(200).split(size):
        gp.update(x[rows], y[rows])
    noise = NOISE * torch.exp2(torch.arange(199, -1, -1).to(x) / 30)
    expected = sgpr(gp, x, y, test, noise)
    assert_moments(gp.posterior(test), expected, 1e-6)
    assert_moments(gp.update(x[:1], [torch.nan]).posterior(test), expected, 1e-6)


def test_row_by_row_fading_weighs_the_summary_and_the_newest_rows_alike():
    (x, y), z, test = data(200), rand(12, 2), rand(5, 2)
    gp = online_gp(x[:0], y[:0], half_life=30, inducing_points=z, pivot_margin=1e11)
    for row in torch.arange(200).split(1):
        gp.update(x[row], y[row])
    noise, old = (
        NOISE * torch.exp2(torch.arange(199, -1, -1).to(x) / 30),
        200 - gp.summary()["rows_exact"],
    )
    parts = gp.covar_module, gp.mean_module, gp.inducing_points, x[:old], y[:old], noise[:old]
    before = reference.sgpr(*parts, torch.cat([x[old:], test]))
    assert_moments(gp.posterior(test), reference.condition(*before, y[old:], noise[old:]), 1e-6)


def test_old_regions_return_to_the_prior():
    x, y = data(900)
    gp = online_gp(x[:100] + 9, y[:100] + 5, half_life=25, inducing_points=20)
    prior = moments(online_gp(x[:0], y[:0]).posterior(x[:3] + 9))
    assert_moments(gp.update(x[100:], y[100:]).posterior(x[:3] + 9), prior, 1e-4)


def test_spikes_are_ignored_and_a_real_shift_is_followed():
    x = rand(900, 1)
    level = torch.sin(5 * x[:, 0]) + 3 * (torch.arange(900, device=x.device) >= 450)
    y = level + 0.1 * randn(900)
    y[20::40] += 8
    likelihood = gpytorch.likelihoods.StudentTLikelihood()
    gp = OnlineVariationalGP(
        x[:200], y[:200], likelihood=likelihood, half_life=40, inducing_points=24
    ).fit()
    errors = []
    for i in range(200, 900, 5):
        errors.append(rmse(gp, x[i : i + 5], level[i : i + 5]))
        gp.update(x[i : i + 5], y[i : i + 5])
    assert max(errors[:50]) < 0.2
    assert max(errors[-30:]) < 0.3


def test_remove_is_exact_while_the_row_is_held():
    (x, y), z, test = data(300), rand(12, 2), rand(5, 2)
    for gp in (online_gp(x[:50], y[:50]), pinned(x[:0], y[:0], z, memory_size=64).update(x, y)):
        before = moments(gp.posterior(test))
        gp.update(x[7], [1e6]).update(x[7], y[7]).remove(x[[7, 7]], [1e6, y[7].item()])
        assert_moments(gp.posterior(test), before, 1e-6)
    with pytest.raises(ValueError, match=r"row \d+ .* of the 300 rows seen can still"):
        gp.remove(x[:20], y[:20])
    assert_moments(gp.posterior(test), before, 1e-6)


def test_reset_keeps_the_hyperparameters():
    (x, y), test = data(400), rand(5, 2)
    gp = OnlineVariationalGP(x, y, inducing_points=20).fit()
    learnt = gp.summary()["hyperparameters"]
    assert (gp.reset().summary()["rows_seen"], gp.summary()["hyperparameters"]) == (0, learnt)
    expected = gp.condition_on_observations(x[:9], y[:9]).posterior(test)
    assert_moments(gp.update(x[:9], y[:9]).posterior(test), expected)


@pytest.mark.parametrize("memory_size", [32, 2048])
def test_merging_shards_on_the_same_points_gives_the_batch_posterior(memory_size):
    (x, y), z, test = data(600), rand(12, 2), rand(5, 2)
    first, second = (
        pinned(x[:0], y[:0], z, memory_size=memory_size).update(*part)
        for part in zip(x.chunk(2), y.chunk(2), strict=True)
    )
    assert_moments(first.merge(second).posterior(test), sgpr(first, x, y, test))
    assert (first.summary()["rows_seen"], second.summary()["rows_seen"]) == (600, 300)


def test_merging_across_inducing_sets_and_hyperparameters():
    (x, y), test = data(2000), rand(200, 2)
    left = x[:, 0] < 0.5
    shards = [
        online_gp(x[:0], y[:0], inducing_points=50, memory_size=64).update(x[part], y[part])
        for part in (left, ~left)
    ]
    batch = rmse(online_gp(x, y, inducing_points=50), test, signal(test))
    assert rmse(copy.deepcopy(shards[0]).merge(shards[1]), test, signal(test)) < 2 * batch
    shards[1].covar_module.outputscale = 2.0
    with pytest.raises(ValueError, match=r"its covar_module\.outputscale differs"):
        shards[0].merge(shards[1])
    whole = OnlineVariationalGP(x[~left], y[~left]).fit(
        5
    )  # other hyperparameters, but all its rows
    assert rmse(shards[0].merge(whole), test, signal(test)) < 2 * batch


def test_two_processes_give_the_one_process_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT / "src"),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    script = [str(ROOT / "examples" / "sharded.py"), str(tmp_path / "gp.pt")]
    subprocess.run([*launch, *address, *script], check=True, env=environment, timeout=180)
    x, y = map(torch.cat, zip(shard(0), shard(1), strict=True))
    gp = OnlineVariationalGP(x[:0], y[:0])
    gp.load_state_dict(torch.load(tmp_path / "gp.pt", weights_only=True))
    assert gp.summary()["rows_seen"] == 40_000
    assert 1000 < gp.summary()["rows_held"] <= 2048
    assert_moments(
        gp.posterior(x[:5]), copy.deepcopy(gp).reset().update(x, y).posterior(x[:5]), 1e-8
    )


def test_a_data_loader_is_absorbed_whole_or_not_at_all():
    (x, y), z, test = data(500), rand(12, 2), rand(5, 2)
    gp = pinned(x[:0], y[:0], z).update(DataLoader(TensorDataset(x, y), batch_size=64))
    assert_moments(gp.posterior(test), sgpr(gp, x, y, test))
    x[400, 0] = torch.nan
    fresh = OnlineVariationalGP(x[:0], y[:0])
    before = copy.deepcopy(fresh.state_dict())
    with pytest.raises(ValueError, match="X to be finite"):
        fresh.update(DataLoader(TensorDataset(x, y), batch_size=64))
    assert_close(fresh.state_dict(), before, atol=0, rtol=0)


def test_marginals_at_very_many_points_come_in_chunks():
    gp, test = online_gp(*data(300), inducing_points=64), rand(200_000, 2)
    for x in (test, test.unsqueeze(1)):
        many, few = (
            gp.posterior(x, observation_noise=True),
            gp.posterior(x[-7:], observation_noise=True),
        )
        assert_close((many.mean[-7:], many.variance[-7:]), (few.mean, few.variance))


@pytest.mark.parametrize(
    "options", [{"half_life": 90, "inducing_points": 14}, {"train_Yvar": 0.05}]
)
def test_a_resumed_stream_goes_on_exactly_in_a_model_built_on_nothing(options):
    (x, y), test = data(900), rand(5, 2)
    gp = OnlineVariationalGP(x[:50], y[:50], memory_size=100, **options).fit(5)
    noise = options.get("train_Yvar")
    gp.update(x[50:500], y[50:500], noise)
    resumed = OnlineVariationalGP(x[:0].float(), y[:0].float())
    resumed.load_state_dict(gp.state_dict())
    for model in (gp, resumed):
        for rows in torch.arange(500, 900).split(23):
            model.update(x[rows], y[rows], noise)
    assert_moments(resumed.posterior(test), gp.posterior(test), 1e-8)
    assert resumed.summary() == gp.summary()


def test_format_1_still_loads_and_a_newer_one_is_refused():
    saved = torch.load(ROOT / "tests" / "fixtures" / "online_gp_format_1.pt", weights_only=True)
    gp = OnlineVariationalGP(saved["x"][:0], [])
    gp.load_state_dict(saved["state"])
    assert_moments(gp.posterior(saved["x"]), (saved["mean"], saved["covariance"]))
    assert gp.update(saved["x"], saved["mean"]).fit(2).summary()["rows_seen"] == 154
    with pytest.raises(ValueError, match="format 1 or older, but got format 2"):
        gp.load_state_dict({**saved["state"], "ovc.version": torch.tensor(2)})


def test_ctrl_c_while_new_hyperparameters_are_being_written_changes_nothing(monkeypatch):
    gp = OnlineVariationalGP(*data(30))
    before, real = copy.deepcopy(gp.state_dict()), base.StatefulModule._copy_values

    def copy_then_interrupt(self, *arguments):
        real(self, *arguments)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(base.StatefulModule, "_copy_values", copy_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        gp.fit()
    assert_close(gp.state_dict(), before, atol=0, rtol=0)


def test_threads_may_read_and_write_at_once():
    (x, y), z, test = data(400), rand(12, 2), rand(5, 2)
    gp, seen = pinned(x[:40], y[:40], z), []

    def write(rows):
        for chunk in rows.split(6):
            gp.update(x[chunk], y[chunk])
        gp.fit(2)

    threads = [
        threading.Thread(target=write, args=(rows,)) for rows in torch.arange(40, 400).chunk(3)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen.append(gp.posterior(test).mean)
    assert torch.stack(seen).isfinite().all()
    assert_moments(gp.posterior(test), sgpr(gp, x, y, test, gp.likelihood.noise))


def test_a_new_region_is_learnt_late_in_a_stream_even_from_one_row_in_many():
    gp = OnlineVariationalGP(*data(500)).fit().update(*data(30_000))
    for _ in range(100):
        x = rand(32, 2)
        x[1, 0] += 2.5
        gp.update(x, signal(x) + 0.05 * randn(32))
    probes = rand(200, 2) + x.new_tensor([2.5, 0])
    assert (gp.predict(probes)[:, 0] - signal(probes)).square().mean().sqrt() < 0.15
