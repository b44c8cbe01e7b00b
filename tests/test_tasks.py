import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from gpml_ovc import Tasks
from gpml_ovc.gpml import episodes
from gpml_ovc.gpml.tasks import TaskBatch


def numbered(sizes):
    """Row j of task i has the input j and the target i."""
    return Tasks.from_pairs((np.arange(size), np.full(size, i)) for i, size in enumerate(sizes))


def test_ragged_pairs_can_be_indexed_and_packed():
    tasks = numbered([2, 5, 0, 3])
    assert [len(x) for x, _ in tasks] == [2, 5, 0, 3]
    assert tasks[-1][1].tolist() == [[3]] * 3
    assert (tasks[[3, 1]].names, len(tasks[1:])) == ([3, 1], 3)
    batch = TaskBatch.unpack(tasks.to_tensor(), 1, 1)
    assert batch.mask.sum((1, 2)).tolist() == [2, 5, 0, 3]
    assert_close(batch.x[1], tasks[1][0])


def test_a_function_of_each_task_sees_little_padding_and_keeps_the_order():
    sizes, shapes = [2, 5000, 0, 3, *[6, 7] * 200], []

    def total(batch):
        shapes.append(batch.mask.shape[:2])
        return (batch.y * batch.mask).sum((1, 2))

    assert numbered(sizes).map(total, width=2**12).tolist() == [i * n for i, n in enumerate(sizes)]
    assert sum(shape.numel() for shape in shapes) < 2 * sum(sizes)


def test_targets_may_be_missing_one_by_one():
    nan = np.nan
    tasks = Tasks.from_pairs([([1, 2, 3], [[1, nan], [nan, nan], [5, 6]])])
    assert tasks.padded().mask.tolist() == [[[True, False], [True, True]]]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([[0, 1], [np.nan, 1]], [1, 2]), "inputs of task 1 to be finite, but row 1"),
        ((np.ones((2, 3)), [1, 2]), "inputs of task 1 to have 2 columns"),
        ((np.ones((2, 2)), [1, 2, 3]), "targets of task 1 to have a row for each"),
        ((np.ones((2, 2)), np.ones((2, 2))), "targets of task 1 .* 1 columns"),
        ((np.ones((2, 2)), [1, np.inf]), "targets of task 1 to be finite, but row 1"),
    ],
)
def test_a_bad_task_is_named(pair, message):
    with pytest.raises(ValueError, match=message):
        Tasks.from_pairs([(np.ones((3, 2)), np.ones(3)), pair])


@pytest.mark.parametrize("as_text", [False, True])
def test_frames_with_text_dates_and_gaps(as_text):
    days = pd.to_datetime(["2024-01-20", "2024-01-01", "2024-01-02", "2024-01-03"])
    frame = pd.DataFrame(
        {
            "shop": ["b", "b", "a", "b"],
            "day": days.strftime("%Y-%m-%d") if as_text else days,
            "sky": ["sun", "rain", "sun", "sun"],
            "open": [True, False, True, True],
            "sold": pd.array([3, 1, 7, None], dtype="Int64"),
        }
    )
    tasks = Tasks.from_frame(frame, task="shop", x=["day", "sky", "open"], y="sold")
    x, y = tasks[0]
    assert (tasks.names, y.tolist()) == (["b", "a"], [[1], [3]])
    assert x[1, 0] - x[0, 0] == 19 * 86_400
    assert x[:, 3:].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert_close(x[0, 1:3] @ x[1, 1:3], torch.tensor(2 * np.pi * 19 / 7).cos())  # a weekly cycle
    with pytest.raises(ValueError, match="column 'sky', but row 2"):
        Tasks.from_frame(frame.assign(sky=["a", "a", None, "a"]), "shop", "sky", "sold")
    with pytest.raises(ValueError, match=r"columns \['price'\]"):
        Tasks.from_frame(frame, "shop", "price", "sold")


@pytest.mark.parametrize("earliest", [False, True])
def test_episodes_never_share_a_row_and_short_tasks_get_fewer_shots(earliest):
    tasks, chosen = numbered([2, 4, 30]), torch.arange(3).repeat(20)
    support, query, _ = episodes.Protocol((5, 5), 8, earliest).split(tasks, chosen)
    for i, task in enumerate(chosen.tolist()):
        seen, asked = (part.x[i][part.mask[i]].tolist() for part in (support, query))
        assert (len(seen), len(asked)) == [(1, 1), (3, 1), (5, 8)][task]
        assert len({*seen, *asked}) == len(seen) + len(asked)
        assert {*support.y[i][support.mask[i]].tolist(), *query.y[i][query.mask[i]].tolist()} == {
            task
        }
        assert not earliest or sorted(seen) == list(range(len(seen)))


def test_held_out_tasks_are_disjoint_runs():
    training, held = episodes.hold_out(numbered([2] * 100), 0.2)
    assert sorted(training.names + held.names) == list(range(100))
    assert (len(held), int((np.diff(held.names) > 1).sum())) == (20, 4)


@pytest.mark.parametrize("shape", [(6,), (4, 6, 1)])
def test_endless_tasks_come_singly_or_in_batches(shape):
    source = Tasks.from_function(lambda: (torch.rand(shape), torch.rand(shape)))
    first, second = source.take(8), source.take(8)
    assert first.sizes.tolist() == [6] * 8
    assert not torch.equal(first.x, second.x)


def test_numeric_text_is_a_number_and_tasks_have_names():
    frame = pd.DataFrame({"land": list("aabb"), "year": ["1960", "1970"] * 2, "y": range(4)})
    tasks = Tasks.from_frame(frame, task="land", x="year", y="y")
    assert torch.cat(tasks["b"], dim=1).tolist() == [[1960, 2], [1970, 3]]
    assert tasks[["b", "a"]].names == ["b", "a"]
    with pytest.raises(KeyError, match="such as 'a', but got 'c'"):
        tasks["c"]
    coded = frame.astype({"year": "category"})
    assert Tasks.from_frame(coded, task="land", x="year", y="y").num_inputs == 2
