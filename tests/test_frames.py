"""Data frames, dates, and the warm start that BoTorch loops use."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import PosteriorMean
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP, TrustRegion, maximize

from .cases import assert_moments, data


@pytest.fixture
def frame():
    days = pd.date_range("2020-01-01", periods=60)
    return pd.DataFrame({"day": days, "site": np.arange(60) % 3, "y": np.sin(np.arange(60) / 9)})


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_dates_are_unix_seconds_in_any_unit_or_zone(frame, unit):
    gp = OnlineVariationalGP(frame[["day", "site"]], frame.y)
    expected = gp.predict([[1577836800 + 86400 * 14, 2]])
    row = frame[14:15].astype({"day": f"datetime64[{unit}]"})
    assert_close(gp.predict(row), expected)
    zoned = row.assign(day=row.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    assert_close(gp.predict(zoned), expected)
    with pytest.raises(ValueError, match="finite, but row 0"):
        gp.update(row.assign(day=pd.NaT), [1.0])


def test_columns_are_read_by_name_also_after_loading(frame):
    gp = OnlineVariationalGP(frame[["day", "site"]], frame.y, cat_dims=["site"])
    loaded = OnlineVariationalGP(np.empty((0, 2)), [], cat_dims=[1])
    loaded.load_state_dict(gp.state_dict())
    assert_close(loaded.predict(frame[["y", "site", "day"]]), gp.predict(frame[["day", "site"]]))
    with pytest.raises(ValueError, match=r"\['site'\] are missing"):
        gp.update(frame[["day", "y"]], frame.y)
    with pytest.raises(TypeError, match="column 'site' of X"):
        gp.predict(frame.assign(site="a"))
    with pytest.raises(TypeError, match="fit takes no data"):
        gp.fit(frame, frame.y)


def test_a_row_of_a_frame_and_a_bare_date_work(frame):
    gp, by_day = (OnlineVariationalGP(frame[c], frame.y) for c in (["day", "site"], ["day"]))
    assert_close(gp.predict(frame.iloc[3]), gp.predict(frame[3:4]))
    assert_close(gp.predict([[np.datetime64("2020-01-04T00"), 0.0]]), gp.predict(frame[3:4]))
    for query in (frame.iloc[3], frame.day[3], frame.day[3].date()):
        assert_close(by_day.predict(query), by_day.predict(frame[3:4]))


def test_targets_bounds_and_trust_regions_are_read_by_name():
    table = pd.DataFrame(data(40)[0].numpy(force=True) * [1, 100], columns=["a", "b"])
    table = table.assign(u=table.a, v=-table.b)
    gp, twin = (OnlineVariationalGP(table[["a", "b"]][:9], table[["u", "v"]][:9]) for _ in "12")
    gp.update(table[9:], table[["v", "u"]][9:])
    assert_close(gp.predict(table), twin.update(table[9:], table[["u", "v"]][9:]).predict(table))
    bounds = pd.DataFrame({"b": [0, 100], "a": [0, 1]})
    assert maximize(PosteriorMean(gp.models[0]), bounds)[0][0, 0] <= 1
    assert TrustRegion(bounds).update(table, table.u).best_x[1] == table.a.max()


def test_rows_that_were_removed_do_not_come_back_with_a_warm_start():
    x, y = data(30)
    for changed in (
        OnlineVariationalGP(x, y).remove(x[-5:], y[-5:]),
        OnlineVariationalGP(x, y).reset(),
    ):
        loaded = OnlineVariationalGP(x, y)
        loaded.load_state_dict(changed.state_dict())
        assert loaded.summary()["rows_seen"] == changed.summary()["rows_seen"] < 30


def test_a_model_rebuilt_on_more_rows_keeps_them_when_it_loads_the_old_state():
    x, y = data(30)
    old, rebuilt = (
        OnlineVariationalGP(x[:20], y[:20]).fit(),
        OnlineVariationalGP(x.flip(0), y.flip(0)),
    )
    rebuilt = deepcopy(rebuilt)
    saved = old.state_dict()
    rebuilt.load_state_dict(saved)
    assert_moments(rebuilt.posterior(x), old.update(x[20:], y[20:]).posterior(x))
    old.load_state_dict(saved)  # rolling back still works
    assert old.summary()["rows_seen"] == 20
    assert torch.equal(old.train_inputs[0], x[:20])
