import json
from pathlib import Path

import pytest
from helpers import TOYS, cli, contents, rows, run
from servers import openpi_server

import rollcast
from rollcast.options.secrets import Scrubber, without_secrets

CODE = """
import gymnasium as gym, toys

class Task(toys.Counter):
    def __init__(self, api_key, login=None, render_mode=None):
        super().__init__(render_mode)
        assert api_key.startswith("MADE-UP") and (login is None or login["password"].startswith("MADE-UP"))
        print("connected with", api_key)
        self.api_key = api_key

    def reward(self, action):
        if self.key % 5 == 0:
            raise PermissionError(f"{self.api_key} has expired")
        return 1.0

def signed(env, secret):
    assert secret.startswith("MADE-UP")
    return env

def act(observation, hf_token):
    assert hf_token.startswith("MADE-UP")
    return 0
"""
GIVEN = ["--env-arg=api_key=MADE-UP-1", "--env-arg=password=MADE-UP-2", "--env-arg=secret=MADE-UP-3"]


def holders(folder):
    return [path for path, data in contents(folder).items() if data and b"MADE-UP" in data]


def test_what_is_hidden():
    kept = {"tokens": "a", "tokenizer": "b", "eos_token": 128009, "secretive": "c", "password": "", "untoken": "d"}
    assert without_secrets(kept) == kept
    hidden = without_secrets([{"HF_TOKEN": "a", "deep": ({"wandb_api_key": "b"},)}])
    assert hidden == [{"HF_TOKEN": "<hidden>", "deep": ({"wandb_api_key": "<hidden>"},)}]
    given = {"accessToken": "a", "secret_key": "b", "token": ["c"], "password": 84629173, "db": "sql://me:d@host"}
    assert set(without_secrets(given).values()) == {"<hidden>"}
    assert "quo" not in Scrubber(quoted := {"password": "back\\slash 'quo\"te"})(f"{quoted}")
    words = ["train.py", "--api-key", "ab", "--hf_token=cd", "--tokens=5", "ws://me:pw@host/?token=x"]
    assert Scrubber().command(words)[1:] == [
        *("--api-key", "<hidden>", "--hf_token=<hidden>", "--tokens=5"),
        "ws://me:<hidden>@host/?token=<hidden>",
    ]


@pytest.mark.slow
def test_no_file_holds_a_secret_and_each_later_command_asks_for_it(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TOYS.parent))
    Path("code.py").write_text(CODE)
    command = ["run", "code.py:Task", "--policy=code.py:act", "--policy-arg=hf_token=MADE-UP-4", "--out=a", "--resume"]
    command += ["--env-arg", "login={'password': 'MADE-UP-2'}", "--wrapper=code.py:signed(secret='MADE-UP-3')"]
    cli(*command, GIVEN[0], "--workers=1", "--episodes=20", "--best=1", status=1)
    assert holders("a") == [] and "connected with <hidden>" in Path("a/logs/worker-0.log").read_text()
    assert "--env-arg api_key=..." in cli(*command, "--workers=0", status=2).stderr
    cli(*command, "--env-arg=api_key=MADE-UP-renewed", "--workers=0", "--episodes=30", status=1)
    sound = next(row["episode"] for row in rows("a") if not row["error"])
    for later in (["replay", "a", sound, "--caption"], ["verify", "a"], ["export", "a", "--to=npz"]):
        later += [] if later[0] == "replay" else ["--workers=0"]
        assert "is a secret" in cli(*later, status=2).stderr
        cli(*later, *GIVEN)
    branch = ["branch", "a", sound, "--workers=0", "--tries=1", "--points=2", *GIVEN]
    assert "--policy-arg hf_token=..." in cli(*branch, status=2).stderr
    cli(*branch, "--policy-arg=hf_token=MADE-UP-4")
    assert holders("a") == []


def test_the_secrets_of_cases_reach_no_file_and_no_sink():
    Path("code.py").write_text(CODE.replace("% 5 == 0", "< 0"))
    cases, seen = [{"name": "a", "env_args": {"api_key": "MADE-UP-1"}, "options": {"token": "MADE-UP-2"}}], []
    run("code.py:Task", cases=cases, episodes=2, out="a", sinks=[seen.append])
    assert holders("a") == [] and len(seen) == 2 and "MADE-UP" not in json.dumps(seen)
    assert rollcast.open("a", env_args={"api_key": "MADE-UP", "token": "x"}).episode(0).length == seen[0]["length"]


def test_a_password_in_a_servers_address_is_not_stored():
    with openpi_server(lambda request: {"actions": 0}) as url:
        summary = run("CartPole-v1", url.replace("//", "//me:MADE-UP@") + "/?token=MADE-UP", episodes=2, out="a")
    assert summary.episodes == 2 and holders("a") == []


def test_a_variable_that_is_sent_is_a_secret_whatever_its_name(monkeypatch):
    monkeypatch.setenv("LICENCE", "MADE-UP-1")
    Path("code.py").write_text("import os\n" + CODE + "\nlicensed = lambda: Task(os.environ['LICENCE'])")
    run("code.py:licensed", send_env=["LICENCE"], episodes=30, out="a")
    assert holders("a") == [] and any("<hidden> has expired" in (row["error"] or "") for row in rows("a"))
