"""--vary, from the option to the summary, the exports and a comparison."""

import csv
import json
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from cause_toys import Planted, push, wait
from helpers import ROOT, cli, cli_json, ledger, rows, run
from scipy import stats
from toys import Counter

import rollcast
from rollcast.analysis import failures
from rollcast.analysis.counting import Counting
from rollcast.recording.ledger import reading
from rollcast.report.facts import gather
from rollcast.report.sentences import varied_sentences

PLANTED = f"{ROOT}/tests/support/cause_toys.py:Planted"
RANGES = {"mass": (1, 10), "options.tilt": (-1, 1)}
AGENT = ROOT.parent / "shared/data/agents/ppo/LunarLander-v2_1/LunarLander-v2.zip"


def test_each_episode_equals_a_plain_loop_with_its_values_and_replays():
    summary = run(
        "Pendulum-v1", lambda _: [1.0], vary={"g": (1, 20), "options.x_init": [0.1, 3]}, episodes=8, max_steps=9
    )
    for row in rows(summary):
        env = gym.make("Pendulum-v1", g=row["values"]["g"])
        env.reset(seed=row["seed"], options={"x_init": row["values"]["options.x_init"]})
        assert row["return"] == sum(env.step(np.ones(1, np.float32))[1] for _ in range(9))
    assert rollcast.open(summary.folder).episode(5).return_ == rows(summary)[5]["return"]
    assert summary.warnings == []


@pytest.mark.slow
def test_the_command_finds_a_planted_region_and_repeats_at_any_worker_count_and_after_a_resume():
    flags = PLANTED, "--vary=mass=1:10", "--vary", "options.tilt=-1:1", "--best=0"
    assert (
        "falls below 50% where mass is above 6."
        in cli("run", *flags, "--episodes=400", "--out=two", "--workers=2").stdout
    )
    (region,) = rollcast.open("two").summary.varied["policies"][0]["regions"]
    assert region["where"] == {
        "mass": {"low": pytest.approx(6.3, abs=0.05 * 9), "high": None},
        "options.tilt": {"low": None, "high": pytest.approx(0.25, abs=0.05 * 2)},
    }
    run(PLANTED, vary=RANGES, episodes=70, out="resumed")
    run(PLANTED, vary=dict(reversed(RANGES.items())), episodes=400, out="resumed", resume=True)
    assert ledger("resumed") == ledger("two")
    with reading(Path("two")) as stored:
        assert len(stored.groups()) == len(stored.spans() or [0]) == 1
    assert json.loads(cli("episodes", "two", "--json").stdout.splitlines()[3])["values"].keys() == RANGES.keys()
    with pytest.raises(rollcast.InputError, match="--vary was"):
        run(PLANTED, vary={"mass": (1, 9)}, out="resumed", resume=True)


def test_the_threshold_is_min_success_and_the_page_gives_the_command():
    flags = "--vary=surface='dry','icy','wet, cold'", "--min-success=0.99", "--best=0"
    summary = cli_json("run", PLANTED, *flags, "--episodes=900", "--workers=0", "--out=a", status=3)
    assert "falls below 99%" in next(varied_sentences(summary["varied"]))
    words = shlex.split(gather(Path("a"), served=False)["command"].splitlines()[1])
    assert "surface='dry','icy','wet, cold'" in words


def test_the_probes_do_not_grow_with_the_episodes():
    class Counted(Planted):
        builds = 0

        def __init__(self, **args):
            super().__init__(**args)
            Counted.builds += 1

    def builds_besides_the_episodes(episodes):
        Counted.builds = 0
        return run(Counted, vary=RANGES, episodes=episodes) and Counted.builds - episodes

    assert builds_besides_the_episodes(20) == builds_besides_the_episodes(1000) < 20


def test_a_grids_cells_share_their_seeds_and_a_seed_is_one_unit():
    summary = run(Planted, wait, vary={"mass": [1, 2, 3, 4, 5]}, episodes=200)
    table = rollcast.open(summary.folder).table()
    assert (table.groupby("seed")["mass"].apply(sorted).map(tuple) == (1, 2, 3, 4, 5)).all()
    by_seed = table.groupby("seed")[["return", "success"]].mean()
    assert summary["return"]["intervals"]["mean"] == pytest.approx(
        stats.ttest_1samp(by_seed["return"], 0).confidence_interval()
    )
    exact = stats.binomtest(int(by_seed["success"].sum()), 40).proportion_ci()
    assert summary.success_interval == pytest.approx(list(exact)) and summary["return"]["intervals"]["median"] is None


def test_a_grid_with_too_few_episodes_says_so():
    varied = run(Planted, vary={"mass": [1, 7, 8], "surface": ["dry", "icy"]}, episodes=4).varied
    first, second, third = varied_sentences(varied)
    assert "4 of the 6 combinations" in first and "nowhere clearly" in second and "may be chance" in third


def test_without_success_it_goes_by_return():
    varied = run(Planted, vary={"mass": (1, 41), "options.tilt": (0, 1)}, measure="return", episodes=64).varied
    by_mass, by_tilt = varied_sentences(varied)
    assert "where mass is 1 to 11, and highest" in by_mass and "does not clearly change with options.tilt" in by_tilt


def test_policies_get_the_same_values_and_compare_pairs_by_them_with_a_seed_as_one_unit():
    summary = run(Planted, [wait, push], vary={"mass": [1, 2, 3, 4, 5]}, episodes=100)
    table = rollcast.open(summary.folder).table()
    a, b = (own.set_index(["seed", "mass"]) for _, own in table.groupby("group", sort=False))
    assert list(a.index) == list(b.index) and len(summary.varied["policies"]) == 2
    result = rollcast.compare(summary.folder, videos=0)
    gained_seeds = (b["success"] > a["success"]).groupby("seed").all().sum()
    assert result.pairs == 100 and result.success["gained"] == 5 * gained_seeds and 1 < gained_seeds < 6
    assert result.verdict["winner"] is None  # as independent pairs, ten gains and no loss would be clear
    assert result.gained[0]["values"].keys() == {"mass"}
    other = run(Planted, push, vary={"mass": [5.0, 9]}, episodes=40)
    partly = rollcast.compare(summary.folder, other.folder, policy=a["group"].iloc[0], videos=0)
    assert partly.pairs == 20 and partly.difference["mean"] == pytest.approx(1) and "--vary is" in partly.differences[0]


CASES = [
    {"name": "a", "env_args": {"surface": "=wet"}, "length": 3, "=site": "moon {index}", "surface": "x"},
    {"name": "b", "options": {"goal": [1, 2]}},
]


def test_values_and_a_cases_arguments_and_fields_are_columns_everywhere(monkeypatch):
    sink_rows = []
    stored = rollcast.open(
        run(PLANTED, vary={"mass": (1, 2)}, cases=CASES, episodes=2, sinks=[sink_rows.append]).folder
    )
    mass = stored.row(1)["values"]["mass"]
    expected = {"surface": "=wet", "length": 3, "=site": "moon 1", "fields.surface": "x", "mass": mass}
    assert stored.row(1)["values"] == expected and stored.row(3)["values"] == {"options.goal": [1, 2], "mass": mass}
    assert sorted(sink_rows, key=lambda row: row["episode"]) == list(stored.rows())
    table, pandas = stored.table(), pytest.importorskip("pandas")
    assert table.loc[1, ["length", "values/length", "mass"]].tolist() == [1, 3, mass]
    assert pandas.read_parquet(stored.export("parquet")).loc[3, ["options.goal", "mass"]].tolist() == ["[1, 2]", mass]
    line = list(csv.DictReader(stored.export("csv").read_text().splitlines()))[1]
    assert (line["surface"], line["'=site"], float(line["mass"])) == ("'=wet", "moon 1", mass)
    assert np.load(stored.export("npz", workers=0) / "episode-1.npz")["values/mass"] == mass
    lerobot = pandas.read_parquet(stored.export("lerobot", workers=0) / "meta/episodes")
    assert lerobot.loc[3, ["rollcast/options.goal", "rollcast/mass"]].tolist() == ["[1, 2]", mass]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(stored.export("minari", workers=0, name="a-v0").parent))
    dataset = pytest.importorskip("minari").load_dataset("a-v0")
    assert next(iter(dataset.storage.get_episode_metadata([1])))["values"]["mass"] == mass


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Planted, {"vary": "mas=1:2"}, "With mas=1.* from --vary.*unexpected keyword argument 'mas'. Check --vary"),
        (Planted, {"vary": "mass=-1:50"}, "(?s)With mass=-0.9.*must be positive"),
        (Planted, {"vary": "size=2,3"}, "With size=3 from --vary, the spaces are"),
        (Planted, {"vary": "mass=1:2", "env_args": {"mass": 1}}, "both by --vary and by --env-arg"),
        (Planted, {"vary": "options.goal=1:2", "cases": CASES}, "by the case 'b'"),
        (Planted, {"vary": "mass=1,2", "until_decided": True, "min_success": 0.5}, "Give a range"),
        (Planted, {"vary": "mass=1:2", "seeding": "worker"}, "a seed for each episode"),
        ("gymnasium.vector:CartPole-v1", {"vary": "options.low=-1:0"}, "Use --cases"),
    ],
)
def test_what_cannot_be_varied_is_refused_before_anything_is_written(env, options, words):
    with pytest.raises(rollcast.InputError, match=words):
        run(env, out="run", **options)
    assert not Path("run").exists()


def test_a_key_that_changes_nothing_gets_a_warning():
    def warned(env, vary, **options):
        return [text.split()[1] for text in run(env, vary=vary, episodes=2, max_steps=20, **options).warnings]

    assert warned(Planted, ["options.tlit=0:1", "options.tilt=0:1", "surface=dry,wet"]) == ["options.tlit"]
    assert warned("LunarLander-v3", "wind_power=0:20") == ["wind_power"]
    assert warned("LunarLander-v3", "wind_power=0:20", env_args={"enable_wind": True}) == []


@pytest.mark.slow
@pytest.mark.skipif(not AGENT.exists(), reason="needs the published agents")
def test_the_published_landers_map_agrees_with_plain_runs():
    options = {"success": 200, "env_args": {"enable_wind": True}}
    varied = run(
        "LunarLander-v3", AGENT, vary=["gravity=-10.5:-9.5", "wind_power=0:20"], episodes=192, **options
    ).varied
    bins = varied["policies"][0]["curves"][1]["bins"]
    for own in (bins[:4], bins[-4:]):
        wind = (own[0]["low"] + own[-1]["high"]) / 2
        plain = run(
            "LunarLander-v3", AGENT, episodes=48, success=200, env_args={"enable_wind": True, "wind_power": wind}
        )
        assert np.mean([each["mean"] for each in own]) == pytest.approx(plain.success_rate, abs=0.2)
    assert bins[0]["interval"][0] > bins[-1]["mean"] and bins[0]["mean"] > bins[-1]["interval"][1]


class Fragile(Planted):
    def step(self, action):
        if self.mass > 8:
            raise FloatingPointError("the solver diverged")
        return super().step(1)


def test_the_region_where_errors_occur_is_found():
    summary = run(Fragile, push, vary={"mass": (1, 10)}, episodes=128)
    (region,) = summary.varied["policies"][0]["error_regions"]
    assert region["where"] == {"mass": {"low": pytest.approx(8, abs=0.1), "high": None}}
    assert region["errors"] == region["episodes"] == summary.errors > 20
    assert f"{summary.errors} of {summary.errors} episodes are errors" in next(varied_sentences(summary.varied))


def test_a_range_for_a_whole_number_is_told_to_be_a_list():
    with pytest.raises(rollcast.InputError, match="If a key needs whole numbers, give a list"):
        run("CartPole-v1", vary={"max_episode_steps": (5, 50)})
    assert [row["length"] for row in rows(run("CartPole-v1", vary={"max_episode_steps": [3, 4]}, episodes=2))] == [3, 4]


def test_a_sample_of_a_large_run_has_every_value_of_a_list(monkeypatch):
    class Fails(Counter):
        def reset(self, *, seed=None, options=None):
            self.k = options["k"]
            return super().reset(seed=seed)

        def info(self):
            return {"success": not self.k, "k": self.k, "huge": 2**70 + 2**40 * self.key}

    monkeypatch.setattr(failures, "MOST_EPISODES", 50)
    run(Fails, vary={"options.k": [0, 1]}, record=["k", "huge"], episodes=60, out="a")
    with reading(Path("a")) as stored:
        found = failures.Failures(stored, Counting(stored, rollcast.open("a").description))
    assert (found.failed.mean(), found.factors[0].name) == (0.5, "k")
