import math
import sqlite3

import numpy as np
import pytest

from rollcast.recording.formats import SCHEMA
from rollcast.recording.ledger_writer import insert_episodes


@pytest.mark.parametrize("count", [1, 2, 49, 50, 51, 173])
@pytest.mark.parametrize("is_regular", [True, False], ids=["values that repeat", "values that differ"])
def test_every_value_reaches_its_row(count, is_regular):
    rng, db = np.random.default_rng(count), sqlite3.connect(":memory:")
    db.executescript(SCHEMA)
    episodes, returns = np.arange(count) * 3 + 1000, rng.normal(size=count)
    columns = {
        "episode": episodes,
        "index": episodes - 900 if is_regular else rng.integers(99, size=count),
        "seed": np.full(count, -1) if is_regular else rng.integers(-1, 2, count),
        "return": returns,
        "success": np.ones(count, np.int8) if is_regular else rng.integers(-1, 2, count),
        "score": returns if is_regular else np.where(returns > 0, returns, math.nan),
    }
    insert_episodes(db, {"group": 7, "trace": None}, columns)
    for name, column in (columns | {"group": np.full(count, 7)}).items():
        expected = [None if value == -1 or value != value else value for value in column.tolist()]
        assert [value for (value,) in db.execute(f'SELECT "{name}" FROM episodes ORDER BY episode')] == expected
