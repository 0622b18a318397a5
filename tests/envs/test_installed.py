from pathlib import Path

from helpers import run

import rollcast


def install(version):
    """A package whose name is not its module's."""
    Path("site/arm_sim").mkdir(parents=True, exist_ok=True)
    Path("site/arm_sim/__init__.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\nclass Arm(CartPoleEnv): pass"
    )
    Path("site/robot_lab.dist-info").mkdir(exist_ok=True)
    Path("site/robot_lab.dist-info/METADATA").write_text(f"Name: robot-lab\nVersion: {version}\n")
    Path("site/robot_lab.dist-info/top_level.txt").write_text("arm_sim\n")


def test_the_package_behind_a_factory_is_recorded_and_a_resume_with_another_version_warns(monkeypatch, caplog):
    install("1.2")
    monkeypatch.syspath_prepend(Path("site").absolute())
    Path("mine.py").write_text(
        "import gymnasium as gym\ndef make():\n    import arm_sim\n    return gym.Wrapper(arm_sim.Arm())"
    )
    run("mine.py:make", episodes=2, out="a", workers=1)
    install("1.3")
    run("mine.py:make", episodes=3, out="a", resume=True)
    assert rollcast.open("a").description["versions"]["robot-lab"] == "1.2"
    assert "began with robot-lab 1.2, and goes on with 1.3" in caplog.text
