"""Learn from past sensors, predict a new one from five readings, and draw what was learnt."""

import sys

import numpy as np
from matplotlib import pyplot

from gpml_ovc import GPML, Tasks
from gpml_ovc.plotting import plot_inducing_tasks, plot_prediction, plot_task_distances

random = np.random.default_rng(0)


def sensor(count):
    """A daily temperature cycle with its own level, swing and timing, read at random hours."""
    hours = random.uniform(0, 24, count)
    level, swing, peak = random.normal(15, 3), random.uniform(2, 9), random.uniform(11, 18)
    return hours, level + swing * np.cos((hours - peak) * np.pi / 12) + random.normal(0, 0.4, count)


tasks = Tasks.from_pairs(sensor(random.integers(8, 30)) for _ in range(300))
learner = GPML(num_inducing_tasks=8).fit(tasks, shots=5, steps=1000, seed=0)

hours, degrees = sensor(5)
noon = learner.predict(hours, degrees, [12.0])
print(f"At noon: {noon.mean.item():.1f} ± {1.645 * noon.stddev.item():.1f} degrees")

gp = learner.adapt(hours, degrees)  # a BoTorch model, which goes on learning
print("Rows seen after one more reading:", gp.update([12.0], [20.0]).summary()["rows_seen"])

figure, axes = pyplot.subplots(2, 2, figsize=(10, 7), layout="constrained")
plot_inducing_tasks(learner, ax=axes[0, 0])
plot_task_distances(learner, tasks, ax=axes[0, 1])
plot_prediction(learner, hours, degrees, ax=axes[1, 0]).set_title("A new sensor")
faulty = np.array([4.0, 31.0, 9.0, 25.0, 2.0])
plot_prediction(learner, hours, faulty, ax=axes[1, 1]).set_title("A sensor unlike any before")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "few_shot.png", dpi=90)
