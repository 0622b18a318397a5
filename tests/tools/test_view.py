import asyncio
import http.client
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from helpers import cli, run, viewing

import rollcast
from rollcast.tools.view import serving

TRAP = """
import os, pathlib, toys, time
pathlib.Path(__file__).with_name("ran").touch()
while os.path.exists(__file__ + ".hold"):
    time.sleep(0.01)
Env = toys.Counter
"""


def ask(address, path, method="GET", **headers):
    """The path goes out as it is written."""
    connection, token = http.client.HTTPConnection(urlsplit(address).netloc), address.partition("?token=")[2]
    headers = {"Authorization": f"Bearer {token}"} | headers
    connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
    reply = connection.getresponse()
    reply.body = reply.read()
    connection.close()
    return reply


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    place = tmp_path_factory.mktemp("site")
    (place / "trap.py").write_text(TRAP)
    (place / "secret.json").write_text('{"status": "SECRET"}')
    run("CartPole-v1", episodes=5, best=1, size=60, out=place / "runs/pole")
    run(f"{place}/trap.py:Env", episodes=9, out=place / "runs/sent")
    run("CartPole-v1", episodes=1, out=place / "runs/linked")
    (place / "ran").unlink()
    stranger = os.environ | {"XDG_DATA_HOME": str(place / "stranger")}
    (place / "runs/notes.txt").write_text("SECRET")
    (place / "runs/sent/index.html").write_text("<script>alert(1)</script>")
    (place / "runs/sent/page.html").write_text("<script>alert(1)</script>")
    (place / "runs/pole/videos/leak.mp4").symlink_to(place / "secret.json")
    (place / "runs/linked/summary.json").unlink()
    (place / "runs/linked/summary.json").symlink_to(place / "secret.json")
    with viewing(place / "runs", env=stranger) as address:
        yield address, place


def test_it_serves_nothing_outside_the_runs(site):
    address, place = site
    paths = ["/../secret.json", "/pole/../../secret.json", "/%2e%2e/secret.json", "/pole/..%2f..%2fsecret.json"]
    paths += [f"/{place}/secret.json", "/pole/videos/leak.mp4", "/linked/", "/notes.txt", "/pole/%00", "/pole/.lock"]
    assert [ask(address, path).status for path in paths] == [404] * len(paths)
    listing = ask(address, "/").body
    assert b"./pole/" in listing and b"SECRET" not in listing


def test_loopback_needs_the_token_in_the_printed_address(site):
    address, _ = site
    bare, _, query = address.partition("?")
    assert [ask(bare, path).status for path in ("/", "/pole/run.json", "/?token=", "/?token=wrong")] == [401] * 4
    assert len(query) > 30 and ask(bare, f"/pole/run.json?{query}").status == 200


def test_other_hosts_and_origins_are_refused(site):
    address, _ = site
    assert address.startswith("http://127.0.0.1:")
    assert (
        ask(address, "/", Host="localhost:9").status
        == ask(address, "/", Origin=address.partition("/?")[0]).status
        == 200
    )
    refused = [{"Host": "evil.example"}, {"Host": "127.0.0.1.evil.example"}, {"Origin": "http://evil.example"}]
    for headers in (*refused, {"Origin": "null"}, {"Sec_Fetch_Site": "cross-site"}):
        assert ask(address, "/pole/-/render/1", "POST", **headers).status == 403


def test_videos_come_in_ranges(site):
    address, place = site
    (video,) = (place / "runs/pole/videos/best").iterdir()
    reply = ask(address, f"/pole/videos/best/{video.name}", Range="bytes=10-19")
    assert (reply.status, reply.body, reply.headers["Content-Type"]) == (206, video.read_bytes()[10:20], "video/mp4")


def test_a_sent_folder_runs_none_of_its_code_but_a_gymnasium_id_renders(site):
    address, place = site
    assert b"alert(1)" not in ask(address, "/sent/index.html").body + ask(address, "/sent/").body
    assert ask(address, "/sent/page.html").headers["Content-Disposition"] == "attachment"
    shown = json.loads(ask(address, "/sent/-/render/3", "POST").body)
    assert "--trust-code" in shown["problem"] and "<svg" in shown["curves"] and not (place / "ran").exists()
    other = next(n for n in range(5) if not list((place / "runs/pole/videos/best").glob(f"*-{n}.mp4")))
    shown = json.loads(ask(address, f"/pole/-/render/{other}", "POST").body)
    assert ask(address, f"/pole/{shown['video']}").body[4:8] == b"ftyp"


def test_bad_requests_get_plain_answers(site):
    address, _ = site
    for query in ("sort=return;DROP", "offset=x", "outcome=1", "low=abc"):
        assert ask(address, f"/pole/-/episodes?{query}").status == 400
    assert b"The highest is 4" in ask(address, "/pole/-/render/99", "POST").body


@pytest.mark.slow
def test_the_rendering_queue_is_bounded(site):
    _, place = site
    (hold := place / "trap.py.hold").touch()
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    with viewing(place / "runs/sent", "--trust-code", env=variables) as address, ThreadPoolExecutor(6) as threads:
        asked = [threads.submit(ask, address, f"/-/render/{episode}", "POST") for episode in range(6)]
        answers = as_completed(asked)
        try:
            assert [next(answers).result().status for _ in range(2)] == [429, 429]
        finally:
            hold.unlink()
        for answer in [json.loads(each.result().body) for each in answers]:
            assert answer["video"], answer["problem"]


def test_listening_elsewhere_needs_a_token(site, monkeypatch):
    _, place = site
    monkeypatch.delenv("ROLLCAST_API_KEY", raising=False)
    assert "ROLLCAST_API_KEY" in cli("view", place / "runs", "--host=0.0.0.0", status=2).stderr
    monkeypatch.setenv("ROLLCAST_API_KEY", "sesame")
    # A name that the server does not know for loopback, though it leads there.
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **more: resolve("127.0.0.1", *rest, **more))

    def visit(address):
        address = address.partition("?")[0]
        assert [ask(address, path).status for path in ("/", "/?token=wrong", "/pole/run.json")] == [401] * 3
        cookie = ask(address, "/?token=sesame").headers["Set-Cookie"]
        assert ask(address, "/pole/?find=a+b&token=sesame", Accept="text/html").headers["Location"] == "./?find=a+b"
        assert "HttpOnly" in cookie and ask(address, "/", Cookie=cookie.partition(";")[0]).status == 200
        assert ask(address, "/", Authorization="Bearer sesame", Host="evil.example").status == 403

    async def main():
        async with serving(place / "runs", "lab.example", 0) as address:
            await asyncio.to_thread(visit, address)

    asyncio.run(main())


def test_a_folder_with_no_run_is_bad_input(tmp_path):
    Path("notes.txt").touch()
    assert "no run folder" in cli("view", tmp_path, status=2).stderr


def test_a_comparison_opens_only_the_very_runs_that_it_compared():
    for name in "ab":
        run("CartPole-v1", episodes=3, out=name)
    rollcast.compare("a", "b", videos=0, out="c")
    run("CartPole-v1", episodes=3, out="private")
    forged = json.loads(Path("c/comparison.json").read_text())
    forged["runs"]["b"]["path"] = "../private"
    Path("c/comparison.json").write_text(json.dumps(forged))
    with viewing("c") as address:
        paths = ("/-/a/", "/-/a/run.json", "/-/b/", "/-/b/run.json", "/-/a/../private/run.json", "/-/a/%2e%2e/private/")
        assert [ask(address, path).status for path in paths] == [200, 200, 404, 404, 404, 404]
