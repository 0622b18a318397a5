"""The pages in a real browser, from disk and served."""

import base64
import contextlib
import shlex
import shutil
import sqlite3
from pathlib import Path

import cause_toys
import numpy as np
import pytest
from browsing import expect, listed, plays
from helpers import TOYS, cli, ledger, rows, run, viewing
from processes import wait_until
from toys import Counter, Succeeding, colour_for

import rollcast
from rollcast.media.video import encode
from rollcast.report.pages import write_page

MARKUP = '</script><img src=x onerror="alert(1)"><b id="bold">&amp;'
COLOUR = """video => {
    const pen = document.createElement('canvas').getContext('2d');
    pen.drawImage(video, 0, 0);
    return [...pen.getImageData(5, 5, 1, 1).data].slice(0, 2);
}"""


class Tricky(Succeeding):
    def info(self):
        if self.key % 11 == 0:
            raise ValueError(MARKUP)
        return super().info() | {"note": MARKUP}


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """A run with cases, errors and markup wherever a user can put it, zipped and unpacked elsewhere."""
    place = tmp_path_factory.mktemp("sent")
    cases = [{"name": MARKUP, "seed": 1}, {"name": "plain #1?", "seed": 101}]
    run(Tricky, episodes=20, cases=cases, best=1, worst=1, failed=1, record=["note", "height"], out=place / "made")
    shutil.unpack_archive(shutil.make_archive(place / "zipped", "zip", place / "made"), place / "run #2")
    shutil.rmtree(place / "made")
    return place / "run #2"


@pytest.fixture(scope="module", params=["from disk", "served"])
def address(request, sent):
    if request.param == "from disk":
        yield (sent / "index.html").as_uri()
    else:
        with viewing(sent) as served:
            yield served


@pytest.mark.slow
def test_the_page_shows_the_runs_results_and_its_videos_play(page, address, sent):
    page.goto(address)
    summary = rollcast.open(sent).summary
    mean, low = summary["return"]["mean"], summary.success_interval[0]
    for figure in (f"{mean:.2f}", f"over {summary.episodes} of 40", f"{summary.success_rate:.1%}", f"{low:.1%} to"):
        expect(page.locator("#overview")).to_contain_text(figure)
    videos = page.locator(".video-card video").all()
    assert len(videos) == 9 and page.locator(".chart svg").count() == 1
    for video in videos:
        plays(video)
    expect(page.locator("#failures")).to_contain_text("height")
    expect(page.locator("#errors pre").first).to_contain_text("Traceback")
    expect(page.locator("#actors tbody")).to_contain_text("ended")


@pytest.mark.slow
def test_a_video_whose_seek_never_ends_is_loaded_again(page, address):
    page.goto(address)
    plays(video := page.locator(".video-card video").first)
    # Chromium does this now and then on a busy machine, when a loop goes back to the start.
    stall = """video => new Promise(reloaded => {
        Object.defineProperty(video, 'seeking', {value: true, configurable: true});
        video.addEventListener('loadstart', () => reloaded(delete video.seeking));
    })"""
    assert video.evaluate(stall)
    plays(video)


def test_a_browser_plays_a_video_in_the_right_colour(page):
    script = """async source => {
        const video = Object.assign(document.createElement('video'), {src: source, muted: true});
        await video.play();
        await new Promise(done => video.onended = done);
        const pen = document.createElement('canvas').getContext('2d');
        pen.drawImage(video, 0, 0);
        return [video.duration, ...pen.getImageData(5, 5, 1, 1).data];
    }"""
    red = encode([np.full((33, 47, 3), (255, 0, 0), np.uint8)] * 10, fps=20)
    duration, *colour = page.evaluate(script, "data:video/mp4;base64," + base64.b64encode(red).decode())
    assert duration == pytest.approx(0.5)
    assert colour == pytest.approx([255, 0, 0, 255], abs=6)


def test_markup_stays_text(page, address):
    page.goto(address)
    for place in ("#videos h3", "#groups td", "#errors summary", "#table td"):
        expect(page.locator(place, has_text=MARKUP).first).to_be_visible()
    assert page.locator("#bold, img[onerror]").count() == 0


def test_the_table_sorts_and_filters_by_keyboard(page, address, sent):
    page.goto(address)
    page.get_by_role("button", name="Return", exact=True).press("Enter")
    played = [row for row in rows(sent) if not row["error"]]
    ranked = [str(row["episode"]) for row in sorted(played, key=lambda row: -row["return"])]
    expect(listed(page)).to_have_text(ranked[:25])
    page.get_by_role("button", name="Next").press("Enter")
    expect(listed(page).first).to_have_text(ranked[25])
    page.get_by_label("Outcome").select_option("failed")
    page.get_by_label("Find").fill("PLAIN #")
    page.get_by_label("Return from").fill("0.7")
    kept = {
        row["episode"] for row in played if row["group"] == "plain #1?" and not row["success"] and row["return"] >= 0.7
    }
    expect(listed(page)).to_have_text([each for each in ranked if int(each) in kept])
    assert 0 < len(kept) < 10
    page.get_by_label("Find").fill("%' OR 1=1 --")
    expect(page.locator("#matches")).to_have_text("No episode matches.")


def test_it_fits_a_phone_and_has_a_dark_theme(page, address):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(address)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 24)")
    page.locator("#theme").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


@pytest.mark.slow
def test_a_click_renders_an_episode_and_the_curve_follows_the_playhead(page):
    summary = run(f"{TOYS}:Counter", episodes=9, env_args={"length": 19}, out="a")
    before = sorted(Path("a").rglob("*"))
    with viewing("a", "--trust-code") as served:
        page.goto(served)
        page.locator("#table tbody td:nth-child(2)").nth(5).click()
        plays(video := page.locator("#screen video"))
        assert video.evaluate(COLOUR) == pytest.approx(colour_for(rows(summary)[5]["seed"], 0)[:2], abs=6)
        places = []
        for step in (4, 15):
            video.evaluate("(video, time) => { video.pause(); video.currentTime = time; }", (step + 0.5) / 20)
            expect(page.locator("#curves")).to_have_attribute("data-step", str(step))
            mark, curve = (
                page.locator(f"#curves {part}").first.bounding_box() for part in (".playhead", ".series .line")
            )
            places.append((mark["x"] - curve["x"]) / curve["width"])
        assert places == pytest.approx([4 / 19, 15 / 19], abs=0.02)
        page.keyboard.press("Escape")
        expect(page.locator("#player")).to_be_hidden()
        page.goto("about:blank")
    assert sorted(Path("a").rglob("*")) == before


@pytest.mark.slow
def test_the_page_follows_a_run_and_the_list_shows_it(page):
    def play(count):
        for _ in rollout.episodes(count):
            pass

    Path("runs").mkdir()
    with viewing("runs") as served:
        page.goto(served)
        with rollcast.Rollout(Succeeding, workers=0, best=1, out="runs/live") as rollout:
            play(7)
            expect(page.locator("#runs")).to_contain_text("running")
            rate = np.mean([row["success"] for row in rows("runs/live")])
            expect(page.locator("#runs td").nth(1)).to_have_text(f"{rate:.1%}")
            page.get_by_role("link", name="live").click()
            expect(page.locator("#matches")).to_have_text("1 to 7 of 7")
            play(30)
            expect(page.locator("#matches")).to_have_text("1 to 25 of 37")
            expect(page.locator("#actors tbody td").nth(3)).to_have_text("37")
            best = max(rows("runs/live"), key=lambda row: row["return"])["episode"]
            expect(page.locator("#videos-to-come")).to_have_text(f"Still to come: best 1: episode {best}.")
            wait_until(Path("runs/live/index.html").exists)
        expect(page.locator("h1")).to_contain_text("finished")
        expect(page.locator("#videos-to-come")).to_have_count(0)
        plays(page.locator(".video-card:not([data-outdated]) video"))
        page.goto("about:blank")


def test_a_comparison_has_a_page(page):
    for name, action in (("a", 2), ("b", 0)):
        run(f"{TOYS}:Counter", lambda seen, action=action: action, episodes=12, out=name)
    result = rollcast.compare("a", "b", videos=1, out="c")
    page.goto(Path("c/index.html").absolute().as_uri())
    expect(page.locator("header")).to_contain_text("B is worse")
    expect(page.locator("header")).to_contain_text(f"{result['difference']['mean']:+.2f}")
    plays(page.locator("video"))


@pytest.mark.slow
def test_the_shown_command_plays_the_same_episodes(page):
    options = {"env_args": {"length": 5}, "seed": 4, "wrappers": "StackFrames(size=2)", "success": 3, "record": "obs:/"}
    summary = run(f"{TOYS}:Counter", steps=40, size=(20, 20), caption=True, out="a", **options)
    page.goto(Path("a/index.html").absolute().as_uri())
    words = shlex.split(page.locator("#command pre").inner_text().splitlines()[1])
    cli(*words[1:], "--workers=0", "--out=b")
    assert ledger("b") == ledger(summary) and rows("b")[0]["info"] == rows("a")[0]["info"] != {}


@pytest.mark.slow
def test_the_shown_command_names_the_images_that_the_policy_saw(page):
    Path("looker.py").write_text("def act(seen):\n    return int(seen['image'].sum()) % 2")
    summary = run(f"{TOYS}:Counter", "looker.py:act", observe={"image": "render,size=9x7"}, episodes=6, out="a")
    page.goto(Path("a/index.html").absolute().as_uri())
    cli(*shlex.split(page.locator("#command pre").inner_text().splitlines()[1])[1:], "--workers=0", "--out=b")
    assert ledger("b") == ledger(summary)


def test_a_huge_run_has_a_small_page_with_its_best_episode(page):
    run(Counter, episodes=1, out="a")
    Path("a/summary.json").unlink()
    with sqlite3.connect("a/episodes.sqlite") as db:
        db.execute(
            """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99999)
            INSERT INTO episodes (episode, "group", "index", return, length, terminated, score, worker, info)
            SELECT i, 0, i, i % 1000 + (i = 54321) * 5000, 9, 1, 0, 0, json_object('text', ?) FROM n""",
            ("<\N{SNOWMAN}" * 100,),
        )
    write_page(Path("a"))
    assert Path("a/index.html").stat().st_size < 2e6
    page.goto(Path("a/index.html").absolute().as_uri())
    expect(page.locator("#overview")).to_contain_text("100,000")
    page.get_by_role("button", name="Return", exact=True).click()
    expect(listed(page).first).to_have_text("54321")


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.slow
def test_a_click_on_a_heat_maps_cell_lists_its_episodes(page, served):
    vary = {"mass": (2, 10), "surface": ["dry", "icy", "<b>wet</b>"]}
    run(cause_toys.Planted, [cause_toys.wait, cause_toys.push], vary=vary, episodes=72, out="a")
    table = rollcast.open("a").table()
    own = table[table["group"].str.contains("push") & (table["surface"] == "<b>wet</b>") & table["mass"].between(6, 8)]
    with viewing("a") if served else contextlib.nullcontext(Path("a/index.html").resolve().as_uri()) as address:
        page.goto(address)
        assert page.locator("#varied svg").count() == 2 and not page.locator("#varied b").count()
        cell = page.locator("#varied [data-where*='push'][data-where$='mass 6 to 8, surface <b>wet</b>']")
        assert cell.inner_text() == f"{own['success'].mean():.0%}"
        cell.click()
        page.get_by_text(f"1 to {len(own)} of {len(own)}").wait_for()
        assert page.locator("#table tbody td:first-child").all_inner_texts() == list(map(str, own.index))
        page.click("#cell")
        page.get_by_text("1 to 25 of 144").wait_for()
        page.goto("about:blank")


def test_a_branchs_curve_follows_its_video_and_a_verification_is_shown(page):
    run(f"{cause_toys.__file__}:Corridor", cause_toys.push, env_args={"slip": 0.5}, episodes=8, out="a")
    lost = next(row["episode"] for row in rollcast.open("a").rows() if not row["success"])
    rollcast.branch("a", lost, cause_toys.push, points=3, tries=8, reseed_env=True, workers=0)
    rollcast.verify("a", env=lambda slip: cause_toys.Corridor(), workers=0)
    page.goto(Path("a/index.html").resolve().as_uri())
    assert "recovered is 23" in page.inner_text("#branches") and "the observation differs" in page.inner_text(
        "#verification"
    )
    page.locator(".branch video").scroll_into_view_if_needed()
    page.locator(".branch .chart:not([data-step='0'])[data-step]").wait_for()
    video, chart = (page.locator(f".branch {part}").first.bounding_box() for part in ("video", "svg"))
    assert chart["y"] >= video["y"] + video["height"]
