"""Draw the README's picture: a stream, the value of each next experiment, and a new task."""

import sys

import numpy as np
import torch
from matplotlib import pyplot

from gpml_ovc import GPML, OnlineVariationalGP, Tasks, qOnlineKnowledgeGradient
from gpml_ovc.plotting import plot_prediction

random = np.random.default_rng(0)
torch.manual_seed(0)
grid = np.linspace(0, 10, 300)


def measure(x):
    return np.sin(1.5 * x) + 0.5 * np.sin(0.6 * x + 1) + random.normal(0, 0.2, len(x))


def draw_posterior(gp, ax):
    posterior = gp.posterior(grid, observation_noise=True)
    mean, reach = posterior.mean[:, 0].numpy(), 1.645 * posterior.variance[:, 0].sqrt().numpy()
    ax.plot(grid, mean)
    ax.fill_between(grid, mean - reach, mean + reach, alpha=0.25, linewidth=0)


def draw_stream(ax):
    x = np.concatenate([random.uniform(0, 4, 300), np.sort(random.uniform(4, 8, 1700))])
    y = measure(x)
    gp = OnlineVariationalGP(x[:300], y[:300], inducing_points=20).fit()
    for start in range(300, len(x), 20):
        gp.update(x[start : start + 20], y[start : start + 20])
    ax.plot(x, y, ".", color="0.7", markersize=1.5, zorder=0)
    draw_posterior(gp, ax)
    points = gp.inducing_points
    ax.plot(points, gp.predict(points), "k.", label="inducing points")
    ax.set_title(f"Stream: {gp.summary()['rows_seen']:,} rows, {len(points)} inducing points")
    ax.legend(loc="lower left")


def draw_decision(ax):
    x = np.array([0.1, 0.5, 1.6, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 6.3, 6.8, 7.3, 7.8, 8.3, 9.9])
    y = measure(x)
    gp = OnlineVariationalGP(x, y).fit()
    gains = qOnlineKnowledgeGradient(gp).evaluate_pool(grid[:, None]).numpy()
    draw_posterior(gp, ax)
    ax.plot(x, y, "ko")
    ax.fill_between(grid, -2.8, gains / gains.max() - 2.8, color="C1", label="knowledge gradient")
    ax.axvline(grid[gains.argmax()], color="C1", linestyle=":")
    ax.set_title("Decide: where to measure next")
    ax.legend(loc="upper center")


def task(x):
    height, shift = random.uniform(0.5, 2), random.uniform(0, 6.3)
    return x, height * np.sin(1.5 * x + shift) + random.normal(0, 0.1, len(x))


def draw_new_task(ax):
    tasks = Tasks.from_pairs(task(random.uniform(0, 10, 20)) for _ in range(200))
    learner = GPML().fit(tasks, shots=3, steps=600, seed=0)
    x, y = task(grid)
    ax.plot(x, y, ".", color="0.7", markersize=2, label="unseen")
    support = [25, 60, 110]
    plot_prediction(learner, x[support], y[support], ax=ax)
    ax.set(title="Few-shot: three points of a new task", xlabel="", ylabel="")
    ax.set_ylim(bottom=y.min() - 0.7)
    ax.legend(loc="lower center", ncols=2)
    error = learner.predict(x[support], y[support], x).mean.numpy() - y
    print(f"On the new task: RMSE {np.sqrt(np.mean(error**2)):.2f}, with noise of 0.10")


figure, axes = pyplot.subplots(1, 3, figsize=(13, 3.4), layout="constrained")
for draw, ax in zip([draw_stream, draw_decision, draw_new_task], axes, strict=True):
    draw(ax)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "overview.png", dpi=90)
