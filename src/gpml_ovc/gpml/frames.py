"""Turning data-frame columns into numbers, the same way at training and at prediction."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from .batching import padded_positions, similar_sizes

if TYPE_CHECKING:
    import pandas as pd

Encoding = dict[str, Any]
"""Plain data, so that it can be saved: the task column, the targets, and a recipe per input."""

Positions = tuple[np.ndarray, np.ndarray]
"""Those of a task's rows in the support frame, and in the query frame."""

_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)


def learn_encoding(
    frame: "pd.DataFrame", task: str, x: Sequence[str], y: Sequence[str]
) -> Encoding:
    """Numbers stay, dates become seconds plus the cycles they span, and words become one-hot."""
    require_columns(frame, [task, *x, *y])
    recipes: list[dict[str, Any]] = []
    for name in x:
        column = frame[name].dropna().infer_objects()
        if column.dtype.kind in "biuf" or _is_numeric_text(column):
            recipes.append({"name": name, "kind": "number"})
        elif (seconds := _seconds(column)) is not None and len(seconds):
            times = np.unique(seconds)
            span, step = times[-1] - times[0], np.diff(times).min(initial=np.inf)
            cycles = [period for period in _CYCLES if 2 * step <= period <= span]
            recipes.append({"name": name, "kind": "date", "cycles": cycles})
        else:
            levels = sorted(set(map(str, column.astype(str))))
            recipes.append({"name": name, "kind": "category", "levels": levels})
    return {"task": task, "inputs": recipes, "targets": list(y)}


def encode_inputs(frame: "pd.DataFrame", encoding: Encoding) -> np.ndarray:
    """The `n x d` inputs."""
    require_columns(frame, [recipe["name"] for recipe in encoding["inputs"]])
    blocks = []
    for recipe in encoding["inputs"]:
        column = frame[recipe["name"]]
        reject_rows(column, column.isna(), "a value", "Drop or fill that row.")
        if recipe["kind"] == "number":
            blocks.append(_numbers(column)[:, None])
        elif recipe["kind"] == "date":
            if (seconds := _seconds(column)) is None:
                remedy = "Convert it with pandas.to_datetime."
                reject_rows(column, column.notna(), "dates, as in training", remedy)
            assert seconds is not None
            angles = 2 * np.pi * seconds[:, None] / np.array(recipe["cycles"])
            blocks += [seconds[:, None], np.sin(angles), np.cos(angles)]
        else:
            text, levels = column.astype(str), recipe["levels"]
            expected = f"one of the {len(levels)} categories seen in training, such as {levels[:3]}"
            remedy = "If it holds dates or numbers, convert it before training."
            reject_rows(column, ~text.isin(levels), expected, remedy)
            blocks.append(text.to_numpy(object)[:, None] == np.array(levels, dtype=object))
    return np.concatenate(blocks, axis=1, dtype=np.float64)


def encode_targets(frame: "pd.DataFrame", encoding: Encoding) -> np.ndarray:
    """The `n x m` targets, with NaN where one is missing."""
    require_columns(frame, encoding["targets"])
    return np.stack([_numbers(frame[name]) for name in encoding["targets"]], axis=1)


def time_order(frame: "pd.DataFrame", encoding: Encoding, column: str | None) -> np.ndarray:
    """Row positions sorted by `column`, else by the first date input, else as they stand."""
    dates = [recipe["name"] for recipe in encoding["inputs"] if recipe["kind"] == "date"]
    if column is None and not dates:
        return np.arange(len(frame))
    column = dates[0] if column is None else column
    require_columns(frame, [column])
    return np.argsort(frame[column].to_numpy(), kind="stable")


def match_tasks(support: "pd.DataFrame", query: "pd.DataFrame", task: str) -> list[Positions]:
    """The rows of each task that is asked about."""
    for frame in (support, query):
        if task in frame:
            reject_rows(frame[task], frame[task].isna(), "a task", "Drop or fill that row.")
    if task in support and task in query:
        seen, asked = (frame.groupby(task, observed=True).indices for frame in (support, query))
        if seen and asked and _has_text(seen) != _has_text(asked):
            raise TypeError(
                f"Expected the column {task!r} to have one type in both frames, but got "
                f"{support[task].dtype} and {query[task].dtype}. Convert one with astype."
            )
        return [(seen.get(name, np.arange(0)), rows) for name, rows in asked.items()]
    for frame, other in ((support, query), (query, support)):
        if task in frame and frame[task].nunique() > 1:
            require_columns(other, [task])
    return [(np.arange(len(support)), np.arange(len(query)))] if len(query) else []


def in_batches(tasks: Sequence[Positions], most_rows: int) -> Iterator[Positions]:
    """Tasks of similar sizes together, as `T x k` and `T x q` positions that are padded with -1."""
    for group in similar_sizes(((len(seen), len(asked)) for seen, asked in tasks), most_rows):
        supports, queries = zip(*(tasks[i] for i in group), strict=True)
        yield padded_positions(supports), padded_positions(queries)


def require_one_task(frame: "pd.DataFrame", task: str) -> None:
    if task in frame and (count := frame[task].nunique()) > 1:
        raise ValueError(f"Expected the rows of one task, but column {task!r} names {count}.")


def interval_table(
    mean: np.ndarray, deviation: np.ndarray, level: float, index: "pd.Index", targets: Sequence[str]
) -> "pd.DataFrame":
    """A table of `n x m` normal predictions, with a level of columns for several targets."""
    import pandas as pd

    margin = NormalDist().inv_cdf((1 + level) / 2) * deviation
    columns = {"mean": mean, "std": deviation, "lower": mean - margin, "upper": mean + margin}
    tables = {
        target: pd.DataFrame({name: values[:, i] for name, values in columns.items()}, index)
        for i, target in enumerate(targets)
    }
    return pd.concat(tables, axis=1) if len(tables) > 1 else tables.popitem()[1]


def _has_text(names: Iterable[Any]) -> bool:
    return any(isinstance(name, str) for name in names)


def require_columns(frame: "pd.DataFrame", names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"Expected the columns {missing}, but the frame has {list(frame.columns)}."
        )


def reject_rows(column: "pd.Series", wrong: Any, expected: str, remedy: str) -> None:
    if np.any(wrong):
        first = int(np.argmax(wrong))
        raise ValueError(
            f"Expected {expected} in column {column.name!r}, but row {column.index[first]} has "
            f"'{column.iloc[first]}'. {remedy}"
        )


def _is_numeric_text(column: "pd.Series") -> bool:
    """Such as the years that `melt` leaves. A column of dtype "category" is taken at its word."""
    import pandas as pd

    if column.dtype.kind != "O" or column.dtype == "category":
        return False
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return bool(np.isfinite(values).all())


def _numbers(column: "pd.Series") -> np.ndarray:
    import pandas as pd

    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    wrong = ~np.isfinite(values) & column.notna().to_numpy()
    reject_rows(column, wrong, "a finite number", "Correct that row.")
    return values


def _seconds(column: "pd.Series") -> np.ndarray | None:
    """Seconds since 1970, if the column holds dates, durations or ISO 8601 text."""
    import pandas as pd

    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64)
    if column.dtype.kind != "M":
        column = column.astype(str)
        if not column.str.match(r"\d{4}-\d\d").all():
            return None
    times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():
        return None
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(np.float64)
