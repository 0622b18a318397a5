"""What a page says is what the ledger holds, and nothing on it misleads."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from browsing import expect, listed, plays, texts
from helpers import ROOT, frames, rows, run, viewing
from namespace_cluster import Namespace
from processes import wait_until
from toys import Counter

import rollcast

pytestmark = pytest.mark.slow


class Hill(Counter):
    """It succeeds if the action outdoes the slope, and each episode earns what its seed says."""

    def __init__(self, render_mode=None, length=None, slope=0.0, side="left"):
        super().__init__(render_mode, length)
        self.slope = slope

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": action >= self.slope + self.key % 2}


def always(action):
    Path(f"p{action}.py").write_text(f"def act(observation):\n    return {action}\n")
    return f"p{action}.py:act"


CASES = [{"name": "flat", "env_args": {"slope": 0}}, {"name": "steep", "env_args": {"slope": 1}}]


def in_rollout(use, **options):
    with rollcast.Rollout(Hill, always(1), workers=0, best=1, out="a", **options) as rollout:
        use(rollout)


KINDS = {
    "plain": lambda: run(Hill, always(1), episodes=20, best=2, out="a"),
    "cases": lambda: run(Hill, always(1), episodes=10, cases=CASES, best=1, out="a"),
    "policies": lambda: run(Hill, [always(0), always(2)], episodes=6, cases=CASES, best=1, out="a"),
    "decided": lambda: run(Hill, list(map(always, range(3))), until_decided=True, episodes=200, best=1, out="a"),
    "varied": lambda: run(Hill, always(1), episodes=24, vary={"slope": "0:2"}, best=1, out="a"),
    "generation": lambda: in_rollout(lambda own: list(own.generation([rollcast.Individual()] * 2, 5))),
    "stream": lambda: in_rollout(lambda own: list(own.episodes(32)), cases=CASES),
    "stages": lambda: in_rollout(lambda own: [own.evaluate(4, label=steps) for steps in (0, 9)], cases=CASES),
}


def open_file(page, folder, query=""):
    page.goto(Path(folder, "index.html").absolute().as_uri() + query)


def cells(page, table):
    """Each row's texts, by heading."""
    script = (
        "rows => rows.map(row => Object.fromEntries([...row.cells].map(each => [each.dataset.label, each.innerText])))"
    )
    return page.locator(f"{table} tbody tr").evaluate_all(script)


def first_number(text):
    return float(re.match(r"[-+\d,.]+", text)[0].replace(",", ""))


@pytest.mark.parametrize("kind", KINDS)
def test_each_name_and_number_equals_the_ledgers(page, kind):
    KINDS[kind]()
    folder = "a/evaluation" if kind == "stages" else "a"
    recorded, by_group = {row["episode"]: row for row in rows(folder)}, defaultdict(list)
    for row in recorded.values():
        by_group[row["group"]].append(row)
    open_file(page, folder)
    expect(page.locator("h1")).to_contain_text("Evaluations of a" if kind == "stages" else "a finished")
    expect(listed(page).first).to_be_visible()
    for shown in cells(page, "#table"):
        row = recorded[int(shown["Episode"])]
        assert (shown["Return"], shown["Seed"]) == (f"{row['return']:,.2f}", str(row["seed"]))
        assert (shown["Length"], shown["Outcome"]) == (str(row["length"]), "succeeded" if row["success"] else "failed")
    for card in page.locator(".video-card figcaption").all_inner_texts():
        total, group, episode = re.search(r"return\s+(\S+)\s+(.*?)\s*episode (\d+)", card).groups()
        assert group in ("", recorded[int(episode)]["group"])
        assert total == f"{recorded[int(episode)]['return']:,.2f}"
    results = cells(page, "#groups")
    assert len(results) == len(by_group.keys() - {""})
    for place, shown in enumerate(results):
        page.locator("#groups .name button").nth(place).click()
        expect(page.locator("#matches")).to_contain_text(f"of {shown['Episodes']}")
        first, *_ = cells(page, "#table")
        own = by_group[recorded[int(first["Episode"])]["group"]]
        name, label = next(iter(shown.values())), own[0]["group"]
        assert name == label or kind in ("generation", "stages")
        assert name in first.values()
        assert first_number(shown["Episodes"]) == len(own)
        assert first_number(shown["Mean return"]) == pytest.approx(np.mean([row["return"] for row in own]), abs=0.006)
        assert first_number(shown["Success"]) == pytest.approx(100 * np.mean([row["success"] for row in own]), abs=0.06)
    page.set_viewport_size({"width": 390, "height": 800})
    overflows = (
        "tables => tables.filter(each => each.parentElement.scrollWidth > each.parentElement.clientWidth).length"
    )
    assert page.locator("table.rows").evaluate_all(overflows) == 0


def test_a_policy_that_was_stopped_early_is_named_with_when_and_by_whom(page):
    always(2), Path("same.py").write_text(Path("p2.py").read_text())
    summary = run(Hill, [always(0), "p2.py:act", "same.py:act"], until_decided=True, episodes=200, out="a")
    stopped = summary.decision["policies"][0]
    open_file(page, "a")
    expect(page.locator("#decision")).to_contain_text(
        f"p0.py:act, beaten by {stopped['beaten_by']} after {stopped['episodes']} episodes"
    )
    expect(page.locator("#decision")).to_contain_text("200 episodes of each that remained")


@pytest.mark.parametrize("is_served", [False, True])
def test_a_varied_run_sorts_by_a_value_lists_its_failing_region_and_tells_of_an_altered_link(page, is_served):
    summary = run(Hill, always(2), episodes=200, vary={"slope": "0:3", "side": "left,right"}, out="a")
    region, recorded = summary.varied["policies"][0]["regions"][0], rows("a")
    with viewing("a") as address:
        page.goto(address) if is_served else open_file(page, "a")
        page.locator("#table th", has_text="slope").locator("button").click()
        expect(listed(page)).to_have_text(
            texts(row["episode"] for row in sorted(recorded, key=lambda row: row["values"]["slope"])[:25])
        )
        page.locator(".region").first.click()
        expect(page.locator("#matches")).to_contain_text(f"of {region['episodes']}")
        page.goto(page.url.replace("inside", "insid"))
        expect(page.locator("#unread")).to_contain_text("cell does not fit")
        page.locator("[name=find]").fill("episode 17")
        expect(listed(page)).to_have_text(["17"])
        page.locator("[name=find]").fill("Failed")
        expect(page.locator("#matches")).to_contain_text(f"of {sum(not row['success'] for row in recorded)}")
        page.locator("#next").click()
        expect(page.locator("#table th").first).to_be_in_viewport()
        page.locator("#table .seed").first.dblclick()
        assert "episode=" not in page.url
        page.goto("about:blank")


def test_the_player_reads_out_each_step_and_takes_the_arrow_keys(page):
    run("CartPole-v1", episodes=1, best=1, size=60, fps=2, out="a")
    with viewing("a") as address:
        page.goto(address + "&episode=0")
        plays(video := page.locator("#screen video"))
        video.evaluate("video => { video.pause(); video.currentTime = 1.7 }")
        expect(page.locator("#readout")).to_have_text(
            f"step 3 of {rows('a')[0]['length']} · reward 1.00 · sum so far 3.00"
        )
        video.press("ArrowRight")
        wait_until(lambda: video.evaluate("video => video.currentTime > 1.7"))
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.locator("#copy-link").click()
        expect(page.locator("#copy-link")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == page.url
        page.goto("about:blank")


def test_a_comparison_shows_both_returns_all_pairs_each_cases_own_and_two_videos_as_one(page):
    for name, action in (("a", 2), ("b", 0)):
        run(Hill, always(action), episodes=15, cases=CASES, env_args={"length": 40}, every=1, out=name)
    result = rollcast.compare("a", "b", env=Hill, videos=1, out="c")
    open_file(page, "c")
    first = result.lost[0]
    expect(page.locator("#lost figcaption")).to_contain_text(
        f"return of A {first['return_a']:.2f}return of B {first['return_b']:.2f}"
    )
    expect(page.locator("#lost tbody tr")).to_have_count(result.success["lost"])
    page.locator("#cases button", has_text="steep").click()
    expect(page.locator("#lost tbody tr")).to_have_count(15)
    page.locator("#cases th button", has_text="Case").dblclick()
    expect(page.locator("#cases .name").first).to_have_text("steep")
    open_file(page, "c", f"?episode={first['episode_b']}")
    expect(page.locator("#screen video")).to_have_attribute("src", f"./{first['video']}")
    open_file(page, "c", f"?episode={next(pair['episode_b'] for pair in result.lost[1:] if pair != result.worst[0])}")
    plays((videos := page.locator("#screen video")).last)
    videos.first.evaluate("video => { video.pause(); video.currentTime = 1.5 }")
    wait_until(lambda: videos.last.evaluate("video => video.paused && Math.abs(video.currentTime - 1.5) < 0.06"))


class Cliff(Counter):
    """The action 0 at step 150 loses the episode."""

    def step(self, action):
        self.is_lost = (self.t > 0 and self.is_lost) or (self.t == 150 and action == 0)
        return *super().step(action)[:4], {"is_success": not self.is_lost}


def test_a_branch_says_who_recovered_and_shows_the_steps_that_matter(page):
    run(Cliff, always(0), episodes=1, env_args={"length": 200}, out="a")
    rollcast.branch("a", 0, policy=always(1), env=Cliff, tries=2, workers=0)
    open_file(page, "a")
    expect(page.locator(".findings")).to_contain_text(
        "carried on by p1.py:act, without new randomness in the environment"
    )
    places = page.locator(".detail .centre .dot").evaluate_all(
        "dots => dots.map(each => each.getBoundingClientRect().x)"
    )
    assert min(np.diff(places)) > 20


IN_FIREFOX = """from firefox import firefox
from helpers import viewing
with viewing("a") as address, firefox() as page:
    page.goto(address)
    page.wait_for("#groups .name button", "steep")
    page.wait_for("#matches", "1 to 10 of 10", then="focus")
    page.evaluate("document.querySelector('[name=find]').value = ''")
    page.wait_for("[name=find]", then="focus")
    page.type("episode 12")
    page.wait_for("#matches", "1 to 1 of 1", then="focus")
    page.wait_for("#table tbody button", "12")
    page.wait_for("#readout", "sum so far", then="focus")
    page.type("\\ue00c")  # Escape
    page.wait_for("#player:not([open])", then="focus")
    assert page.errors == [], page.errors
"""


def test_the_main_flow_works_in_firefox(needs, tmp_path):
    """In a network with no way out, since Firefox calls its makers when it starts."""
    needs("namespaces", "firefox-esr")
    run("CartPole-v1", cases=[{"name": "flat"}, {"name": "steep"}], episodes=10, best=1, size=60, out="a")
    network = Namespace(os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT / "tests/support")})
    try:
        program = network.start(sys.executable, "-c", IN_FIREFOX, folder=tmp_path, stderr=subprocess.PIPE)
        told = program.communicate()[1]
        assert program.returncode == 0, told
    finally:
        network.end()


def test_cases_that_are_played_in_turn_show_no_trend():
    run("CartPole-v1", episodes=4, out="plain")
    run("CartPole-v1", episodes=4, cases=[{"name": "short", "max_steps": 2}, {"name": "long"}], out="cases")
    assert "Through the run" in Path("plain/index.html").read_text()
    assert "Through the run" not in Path("cases/index.html").read_text()


def test_the_whole_runs_best_video_names_its_case(page):
    run(
        "CartPole-v1", episodes=2, cases=[{"name": "short", "max_steps": 2}, {"name": "long"}], best=1, size=60, out="a"
    )
    open_file(page, "a")
    expect(page.locator(".video-card .note")).to_have_text(["long"])


def test_a_pair_is_drawn_at_one_scale():
    for name, size in (("a", 120), ("b", 240)):
        run("CartPole-v1", "random" if name == "a" else always(0), episodes=4, size=size, out=name)
    videos = [each["video"] for each in rollcast.compare("a", "b", videos=1, out="c").worst if each["video"]]
    top = frames(Path("c", videos[0]))[0][:120]
    assert top.shape[1] == 480
    assert top[:, :240].mean() == pytest.approx(top[:, 240:].mean(), abs=10)
