"""What a reader does with a page: sharing a view, finding episodes, and watching while the run changes."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from browsing import expect, listed, plays, texts
from helpers import ROOT, TOYS, rows, run, viewing
from processes import wait_until
from toys import Counter

import rollcast

pytestmark = pytest.mark.slow
CASES = {"calm": 0.9, "task-1": 0.6, "storm": 0.2, "task-10": 0.7}
HELD = """
import os, time, toys
while os.path.exists(__file__ + ".hold"):
    time.sleep(0.01)
Env = toys.Counter
"""


class Weather(Counter):
    def __init__(self, render_mode=None, chance=0.5):
        super().__init__(render_mode, length=3)
        self.chance = chance

    def info(self):
        gust = self.key * 7 % 10
        return {"success": gust < 10 * self.chance, "gust": gust, "drift": 0.17199999, "code": 21720}


class Rising(Counter):
    """Each episode is better than the one before, and its video lasts for minutes."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(self, render_mode=None):
        super().__init__(render_mode, length=200)

    def reward(self, action):
        return float(action)


class Constant:
    def __init__(self, observation_space, action_space):
        self.action = 0

    def set_weights(self, weights):
        self.action = int(weights)

    def act(self, observations, context):
        return [self.action] * len(observations)


@contextlib.contextmanager
def opened(folder, served, *options):
    with viewing(folder, *options) if served else contextlib.nullcontext(Path(folder).resolve().as_uri()) as address:
        yield address if served else f"{address}/index.html"


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    cases = [{"name": name, "env_args": {"chance": chance}} for name, chance in CASES.items()]
    folder = tmp_path_factory.mktemp("flows") / "weather"
    run(Weather, cases=cases, episodes=45, best=1, record=["gust", "drift", "code"], out=folder)
    return folder


@pytest.fixture(scope="module", params=["from disk", "served"])
def address(request, weather):
    with opened(weather, request.param == "served") as address:
        yield address


def of_case(folder, name):
    return [row for row in rows(folder) if row["group"] == name]


def test_the_address_holds_the_view_through_a_reload_back_and_forward(page, address, weather):
    ranked = sorted(of_case(weather, "storm"), key=lambda row: -row["return"])
    numbers, find = texts(row["episode"] for row in ranked), page.get_by_label("Find")
    page.goto(address)
    find.press_sequentially("storm")
    page.get_by_role("button", name="Return", exact=True).click()
    expect(listed(page)).to_have_text(numbers[:25])
    listed(page).first.click()

    def shows_the_episode():
        expect(page.locator("#player-title")).to_have_text(f"Episode {numbers[0]}")
        outcome = "succeeded" if ranked[0]["success"] else "failed"
        expect(page.locator("#player-facts")).to_contain_text(f"{outcome} storm · seed {ranked[0]['seed']}")
        plays(page.locator("#screen video"))
        expect(listed(page)).to_have_text(numbers[:25])
        expect(find).to_have_value("storm")

    shows_the_episode()
    sent = page.url
    page.reload()
    shows_the_episode()
    page.go_back()
    expect(page.locator("#player")).to_be_hidden()
    page.go_back()
    expect(listed(page)).to_have_text(sorted(numbers, key=int)[:25])
    page.go_back()  # over all five keys at once
    expect(find).to_have_value("")
    expect(page.locator("#matches")).to_have_text("1 to 25 of 180")
    for _ in range(3):
        page.go_forward()
    shows_the_episode()
    page.goto("about:blank")
    page.goto(sent)
    shows_the_episode()
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "episode=" not in url and "find=storm" in url)
    page.get_by_role("link", name="Videos").click()
    expect(find).to_have_value("storm")


def test_a_garbled_address_and_a_double_click_stay_within_the_table(page, address):
    page.goto(f"{address}{'&' if '?' in address else '?'}sort=nothing&low=abc&cell=%7B&group=%22%5D&page=99&find=storm")
    expect(page.locator("#matches")).to_have_text("26 to 45 of 45")
    page.get_by_role("button", name="Previous").click()
    expect(page.locator("#matches")).to_have_text("1 to 25 of 45")
    page.locator("#next").evaluate("button => { button.click(); button.click(); }")
    expect(page.locator("#matches")).to_have_text("26 to 45 of 45")
    assert "page=2" in page.url
    page.get_by_label("Return from").press_sequentially("-0.5")
    expect(page.get_by_label("Return from")).to_have_value("-0.5")


def test_find_takes_whole_numbers_and_whole_names(page, address, weather):
    page.goto(address)
    everything = rows(weather)
    expected = {
        "172": [172],
        "TASK-1": [row["episode"] for row in everything if row["group"] == "task-1"],
        "task": [row["episode"] for row in everything if row["group"].startswith("task")],
        "gust=3": [row["episode"] for row in everything if row["info"]["gust"] == 3],
        "7": [7, *(row["episode"] for row in everything if row["info"]["gust"] == 7 and row["episode"] != 7)],
        "drift=0.172": list(range(180)),
        str(everything[99]["seed"]): [99],
    }
    for text, episodes in expected.items():
        page.get_by_label("Find").fill(text)
        expect(listed(page)).to_have_text(texts(episodes[:25]))
        expect(page.locator("#matches")).to_contain_text(f"of {len(episodes)}")


def test_the_weakest_case_leads_and_a_click_lists_its_episodes(page, address, weather):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(address)
    rates = {name: sum(row["success"] for row in of_case(weather, name)) for name in CASES}
    names = page.locator("#groups tbody td:first-child")
    expect(names).to_have_text(sorted(rates, key=rates.get))
    expect(page.locator("#overview")).to_contain_text("The weakest case is storm")
    assert (
        names.first.bounding_box()["y"] < 740
        and names.last.bounding_box()["y"] < page.locator("#videos").bounding_box()["y"]
    )
    expect(listed(page)).to_have_count(25)
    for part in ("nav a", "#groups td:nth-child(-n+3)", "#table td:nth-child(-n+3)", "#failures .card:visible"):
        edges = [box["x"] + box["width"] for box in (each.bounding_box() for each in page.locator(part).all())]
        assert edges and max(edges) <= 360, part
    page.get_by_role("button", name="Success").dblclick()
    expect(names).to_have_text(sorted(rates, key=rates.get, reverse=True))
    page.get_by_label("Find").fill("calm")
    page.locator("#groups tbody tr", has_text="task-10").locator("td").nth(1).click()
    expect(listed(page)).to_have_text(texts(row["episode"] for row in of_case(weather, "task-10")[:25]))
    page.reload()
    expect(names.first).to_have_text("calm")
    page.get_by_role("button", name="task-10 ✕").click()
    expect(page.locator("#matches")).to_have_text("1 to 25 of 180")


def test_failure_rates_are_drawn_in_the_pages_own_colours(page, address, weather):
    page.emulate_media(color_scheme="dark")
    page.goto(address)
    card = page.locator("#failures figure").first
    expect(card).to_have_css("background-color", "rgb(26, 29, 36)")
    by_gust = [[not row["success"] for row in rows(weather) if row["info"]["gust"] == gust] for gust in range(10)]
    expect(card.locator("tr")).to_have_text(
        [f"{n} {sum(own) / len(own):.0%}of {len(own)}" for n, own in enumerate(by_gust)]
    )


@pytest.mark.loses_requests
def test_a_video_plays_on_as_it_loses_its_rank_and_a_paused_one_stays_paused(page):
    def improve(action):
        rollout.set_weights(action)
        list(rollout.episodes(1))

    with rollcast.Rollout(Rising, Constant, workers=0, best=1, out="a") as rollout, viewing("a") as served:
        improve(0)
        rollout._session.thread.block(rollout._session.render())
        page.goto(served)
        plays(page.locator("#videos video"))
        first = page.locator("#videos video").element_handle()
        first.evaluate("video => { video.currentTime = 60; video.onloadstart = () => (video.restarted = true); }")
        first.focus()
        improve(2)
        caption = "video => getComputedStyle(video.nextElementSibling, '::before').content"
        expect(page.locator("#videos .video-card")).to_contain_text("earlier best")
        rollout._session.thread.block(rollout._session.render())
        wait_until(lambda: first.evaluate(caption) == '"no longer ranked"')
        assert [path.name for path in Path("a/videos/best").iterdir()] == ["1-episode-1.mp4"]
        expect(page.locator("#videos .video-card:not([data-outdated])")).to_contain_text("episode 1")
        assert first.evaluate("v => v.isConnected && !v.paused && v.currentTime > 60 && !v.restarted && !v.error")

        plays(second := page.locator("#videos .video-card:not([data-outdated]) video"))
        second.evaluate("video => { video.pause(); video.currentTime = 30; }")
        page.locator("#command").scroll_into_view_if_needed()
        expect(page.locator("#videos video")).to_have_count(1)
        second.scroll_into_view_if_needed()
        improve(1)
        expect(page.locator("#matches")).to_have_text("1 to 3 of 3")
        assert second.evaluate("video => [video.paused, video.currentTime]") == [True, 30]
        page.goto("about:blank")


@pytest.mark.loses_requests
def test_the_page_follows_a_replaced_folder_and_outlasts_a_cut_network(page):
    for out, seed in (("a", 1), ("b", 2)):
        run(Counter, episodes=9, seed=seed, out=out)
    seeds, new_seeds = page.locator("#table tbody td:nth-child(5)"), texts(row["seed"] for row in rows("b"))
    with viewing("a") as served:
        page.goto(served)
        expect(seeds).to_have_text(texts(row["seed"] for row in rows("a")))
        shutil.rmtree("a")
        Path("b").rename("a")
        expect(seeds).to_have_text(new_seeds)
        page.context.set_offline(True)
        page.get_by_label("Find").fill("4")
        expect(page.locator("#matches")).to_contain_text("does not answer")
        page.context.set_offline(False)
        expect(seeds).to_have_text([new_seeds[4]])
        expect(page.locator("#offline")).to_be_hidden()
        page.goto("about:blank")


def test_closed_episodes_leave_the_rendering_queue(page):
    Path("held.py").write_text(HELD)
    run("held.py:Env", episodes=9, out="a")
    (hold := Path("held.py.hold")).touch()
    with viewing("a", "--trust-code", env=os.environ | {"PYTHONPATH": str(ROOT / "tests/support")}) as served:
        page.goto(served)
        for episode in range(6):
            with page.expect_request(f"**/render/{episode}"):
                listed(page).nth(episode).click()
            if episode < 5:
                page.keyboard.press("Escape")
        hold.unlink()
        plays(page.locator("#screen video"))
        page.goto("about:blank")


@pytest.mark.parametrize("served", [False, True])
def test_a_training_run_lists_its_stages_and_its_evaluations_lead_back(page, served):
    with rollcast.Rollout(Counter, Constant, env_args={"length": 4}, workers=0, best=0, out="a") as rollout:
        stages = []
        for action in (0, 2):
            list(rollout.episodes(3))
            rollout.set_weights(action)
            stages.append(rollout.evaluate(5, label=1000 * (action + 1)))
    with opened("a", served) as address:
        page.goto(address)
        for row, stage in zip(page.locator("#groups tbody tr").all(), stages[::-1], strict=True):
            expect(row).to_contain_text(f"After {stage.steps:,} steps")
            expect(row).to_contain_text(f"{stage.mean:.2f}")
        expect(page.locator("#videos h3")).to_have_text(
            [f"After {s.steps:,} steps mean {s.mean:.2f}" for s in stages[::-1]]
        )
        assert page.inner_text("#overview").count("steps") == 1
        page.get_by_role("link", name="After 1,000 steps").click()
        expect(listed(page)).to_have_text(texts(range(5)))
        expect(page.locator("#table tbody tr").first).to_contain_text("After 1,000 steps")
        assert not any(
            word in page.inner_text("main").partition("Run it again")[0] for word in ("stages/", "ndividual")
        )
        page.get_by_role("link", name="Training run").click()
        expect(page.locator("#overview")).to_contain_text("Training episodes")
        page.goto("about:blank")


@pytest.mark.parametrize("top", [None, "runs", "runs/c"])
def test_a_comparison_leads_to_its_runs_and_plays_its_pairs(page, top):
    for name, action in (("a", 2), ("b", 0)):
        run(f"{TOYS}:Counter", lambda seen, action=action: action, episodes=6, out=f"runs/{name}")
    result = rollcast.compare("runs/a", "runs/b", videos=1, out="runs/c")
    with opened(top or "runs/c", bool(top), "--trust-code") as address:
        page.goto(address.replace("/?", "/c/?") if top == "runs" else address)
        pairs, (first, second) = page.locator("#worst tbody tr"), result.worst[:2]
        expect(page.locator("#worst figcaption")).to_contain_text(f"episode {first['episode_b']}")
        pairs.first.click()
        plays(page.locator("#screen video"))
        page.keyboard.press("Escape")
        pairs.nth(1).click()
        expect(page.locator("#player-facts")).to_contain_text(
            f"seed {second['seed']} · A: return {second['return_a']:.2f}"
        )
        if top:
            expect(page.locator("#screen video")).to_have_count(2)
            for video in page.locator("#screen video").all():
                wait_until(lambda video=video: video.evaluate("video => video.currentTime > 0"))
        else:
            expect(page.locator("#player-note")).to_contain_text("rollcast view")
        page.keyboard.press("Escape")
        page.get_by_role("link", name="runs/b").click()
        expect(page.locator("#overview")).to_contain_text(f"{result.means['b']:.2f}")
        expect(listed(page)).to_have_count(6)
        page.goto("about:blank")
