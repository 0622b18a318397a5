import hashlib
import http.server
import json
import threading
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import cli, cli_json, ledger, run
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollcast


def save_agent(name, seed=0, statistics=None):
    envs = DummyVecEnv([lambda: gym.make("CartPole-v1")])
    envs = VecNormalize(envs) if statistics else envs
    PPO("MlpPolicy", envs, seed=seed, n_steps=8, batch_size=8, n_epochs=1).learn(8).save(name)
    if statistics:
        envs.save(statistics)
    return Path(name).read_bytes()


def test_a_model_in_a_store_comes_with_its_statistics_and_resumes_on_another_machine(store, monkeypatch):
    store.put("models/agent.zip", save_agent("agent.zip", statistics="vecnormalize.pkl"))
    store.put("models/vecnormalize.pkl", Path("vecnormalize.pkl").read_bytes())
    url = f"{store.url}/models/agent.zip"
    assert run("CartPole-v1", url, episodes=3, out="a").policy_details["normalised"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("other").absolute()))
    summary = run("CartPole-v1", url, episodes=6, out="a", resume=True)
    assert summary.policy == url
    assert ledger(summary) == ledger(run("CartPole-v1", "agent.zip", episodes=6))
    with pytest.raises(rollcast.InputError, match=r"nothing at .*agnet\.zip.*agent\.zip"):
        run("CartPole-v1", f"{store.url}/models/agnet.zip")


@pytest.mark.slow
def test_a_folder_in_a_store_is_searched_and_followed(store):
    first, second = save_agent("1.zip", 1), save_agent("2.zip", 2)
    store.put("models/1.zip", first)

    def on_row(row):
        store.put("models/2.zip", second)

    followed = run("CartPole-v1", f"{store.url}/models", episodes=1, follow=1, sinks=[on_row])
    assert [each["name"] for each in followed.policies] == ["1.zip", "2.zip"]
    assert ledger(run("CartPole-v1", f"{store.url}/models/*.zip", episodes=1)) == ledger(followed)


class Hub(http.server.BaseHTTPRequestHandler):
    """The little of the Hub's interface that a download needs, for one model."""

    def do_HEAD(self):
        files, revision = self.server.files, self.server.revision
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": len(files[name]), "oid": "0"} for name in files
        ]
        path, body = self.path.partition("?")[0], None
        if path.startswith("/api/models/lab/pole/tree/"):
            body = json.dumps(listed).encode()
        elif path.startswith("/api/models/lab/pole"):
            body = json.dumps({"id": "lab/pole", "sha": revision, "siblings": listed}).encode()
        elif path.startswith("/lab/pole/resolve/"):
            body = files.get(path.split("/", 5)[5])
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(body or b"").hexdigest()}
        for name, value in (headers | {"Content-Length": len(body or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *words):
        pass


@pytest.mark.slow
def test_a_model_on_the_hub_plays_and_the_run_records_its_revision(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        hub.files, hub.revision = {"ppo-CartPole-v1.zip": save_agent("agent.zip"), "args.yml": b"{}"}, "a" * 40
        words = ["run", "CartPole-v1", "--workers=0", "--best=0", "--episodes=4", "--out=a", "--policy"]
        summary = cli_json(*words, "hf://lab/pole")
        assert summary["policy"] == f"hf://lab/pole@{'a' * 40}/ppo-CartPole-v1.zip"
        assert ledger(summary) == ledger(run("CartPole-v1", "agent.zip", episodes=4))
        hub.files["ppo-CartPole-v1.zip"], hub.revision = save_agent("newer.zip", 1), "b" * 40
        assert "not the run to resume" in cli(*words, "hf://lab/pole", "--resume", status=2).stderr
        assert "cannot be fetched" in cli(*words[:-2], "--policy=hf://lab/absent", status=2).stderr
        hub.shutdown()
