from pathlib import Path

from helpers import run


def test_control_characters_stay_out_of_the_tables():
    for path in (Path(f"p/{algorithm}/seed{seed}/p.py") for algorithm in "ab" for seed in "12"):
        path.parent.mkdir(parents=True)
        path.write_text("def act(observation): return 0")
    cases = [{"name": "a\x1b[2Jb"}, {"name": "\u202ecafé"}]
    summary = run("CartPole-v1", "p/{algorithm}/seed{seed}/p.py:act", cases=cases, episodes=2, out="a")
    assert len(summary.tables) == 4
    for text in (Path("a", table).read_text("utf-8") for table in summary.tables):
        assert "café" in text and "\x1b" not in text and "\u202e" not in text
