import sys
from pathlib import Path

from rollcast.tools.doctor import examine


def test_two_opencv_packages_get_a_fix_that_keeps_the_users_own(monkeypatch):
    Path("opencv_python.dist-info").mkdir()
    Path("opencv_python.dist-info/METADATA").write_text("Name: opencv_python\nVersion: 4.9.0.80\n")
    monkeypatch.syspath_prepend(Path.cwd())
    (check,) = [check for check in examine("CartPole-v1", {}) if not check.passed]
    pip = f"{sys.executable} -m pip"
    assert check.finding.endswith(
        f"{pip} uninstall -y opencv-python opencv-python-headless && {pip} install --no-deps opencv-python==4.9.0.80"
    )
