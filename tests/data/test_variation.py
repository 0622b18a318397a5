import numpy as np
import pytest
from scipy.stats import qmc

from rollcast import InputError
from rollcast.data.variation import Variation, _sobol, read_vary, vary_texts


def variation(*texts):
    return Variation(read_vary(texts))


def test_the_points_are_those_of_scipy():
    assert (_sobol(np.arange(4096), 5) / 2**32 == qmc.Sobol(5, scramble=False).random(4096)).all()


def test_two_ranges_fill_every_cell_equally_and_never_reach_their_ends():
    both = variation("a=-12:0", "b=0:20")
    values = np.array([list(both.values_at(index).values()) for index in range(1024)])
    assert (np.histogram2d(*values.T, 8, [(-12, 0), (0, 20)])[0] == 16).all()
    assert (values > [-12, 0]).all() and (values < [0, 20]).all()


def test_values_never_change_and_do_not_depend_on_the_order_of_the_keys():
    texts = "gravity=-11.9:-2", "options.side=left,right", "mass=1,2,3", "wind=0:20"
    expected = {"gravity": -9.904297543910797, "options.side": "right", "mass": 1, "wind": 16.32242798106745}
    assert variation(*texts).values_at(100_003) == variation(*texts[::-1]).values_at(100_003) == expected


def test_a_round_has_every_cell_once_at_one_point_of_the_range():
    grid = variation("a=1,2,3", "b=x,y", "c=0:1")
    values = [grid.values_at(index) for index in range(6, 12)]
    assert len({(each["a"], each["b"]) for each in values}) == 6 and len({each["c"] for each in values}) == 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (" a = -1e-3 : 2 ", {"low": -0.001, "high": 2}),
        ("a=1, 2.5,true", [1, 2.5, True]),
        ("a=left, right,3", ["left", "right", 3]),
        ("a=(1,2),(3,4)", [(1, 2), (3, 4)]),
        ("a=[1,2]", [1, 2]),
        ("a='1,5','x:y'", ["1,5", "x:y"]),
        ({"a": (0, 1)}, {"low": 0, "high": 1}),
        ({"a": np.array([0.5, 1])}, [0.5, 1]),
        ({"a": range(3)}, [0, 1, 2]),
    ],
)
def test_it_reads_what_people_type_and_writes_it_back(given, expected):
    found = read_vary(given)
    assert found == {"a": expected}
    assert read_vary(vary_texts(found)) == found


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("gravity", "KEY=LOW:HIGH"),
        ("=1:2", "needs the name"),
        ("a=2:1", "a higher one"),
        ("a=0:inf", "finite"),
        ("a=low:high", "two numbers"),
        ("a=3", "--env-arg"),
        ("a=0:1:0.1", "not several values"),
        ("a=1,,2", "cannot be read"),
        ("a=1,NaN", "finite"),
        ("a=1,1.0", "twice"),
        (["a=1,2", "a=0:1"], "twice"),
        ({"a": (1, 2, 3)}, "a tuple"),
        ({"a": [object(), 1]}, "finite numbers, texts"),
        ({"a": range(10**12)}, "100 values"),
        (dict.fromkeys("abc", range(100)), "1,000,000 combinations"),
    ],
)
def test_what_it_cannot_read_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        read_vary(given)
