import logging
import os
from pathlib import Path

import pytest

from rollcast.runtime.shipping import choose_files

KEY = "-----BEGIN RSA PRIVATE KEY-----\nnot a real one\n"
FILES = {"env.py": "", "assets/arm.xml": "", "ray_bootstrap_key.pem": "", "deploy": KEY, "assets/account.json": KEY}


def chosen(*named):
    here = Path.cwd()
    return {
        str(path.relative_to(here)) for path in choose_files([here / name for name in named]) if here in path.parents
    }


@pytest.fixture(autouse=True)
def project():
    Path("assets").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


def test_keys_stay_behind_unless_named_and_sent_and_skipped_files_are_logged(caplog):
    caplog.set_level(logging.INFO, "rollcast")
    assert chosen("env.py") == chosen("assets") == {"env.py", "assets/arm.xml"}
    assert "look like keys: deploy, ray_bootstrap_key.pem, assets/account.json" in caplog.text
    assert "Sent to the other nodes: " in caplog.text
    assert "deploy" in chosen("deploy")


@pytest.mark.parametrize("home", [".", "assets"])
def test_a_home_folder_gives_only_what_is_named_or_imported(home, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(Path(home).absolute()))
    monkeypatch.syspath_prepend(Path.cwd())
    Path(f"helper_{len(home)}.py").write_text("")
    __import__(f"helper_{len(home)}")
    assert chosen("env.py", ".") == {"env.py", f"helper_{len(home)}.py"}
    assert "is a home folder" in caplog.text


def test_a_large_file_stays_behind_unless_named_and_that_is_logged(caplog):
    Path("assets/mesh.stl").write_bytes(bytes(11 * 2**20))
    assert "assets/mesh.stl" not in chosen("env.py") and "over 10 MB: assets/mesh.stl" in caplog.text
    assert "assets/mesh.stl" in chosen("assets")


def test_a_link_out_of_the_project_is_followed_only_if_named_and_files_skipped_in_a_named_folder_are_logged(
    tmp_path_factory, caplog
):
    (meshes := tmp_path_factory.mktemp("meshes") / "meshes").mkdir()
    (meshes / "arm.stl").touch()
    for link, target in {"meshes": meshes, "assets/loop": Path.cwd(), "home": Path.home(), "root": "/"}.items():
        Path(link).symlink_to(target)
    Path("inner").symlink_to("assets")
    Path("secret.txt").symlink_to(meshes / "arm.stl")
    Path("assets/.zarray").touch()
    Path(os.fsdecode(b"caf\xe9.txt")).touch()
    assert chosen("env.py", "assets") == {"env.py", "assets/arm.xml", "inner/arm.xml"}
    assert "since they are links: home, meshes, root, secret.txt" in caplog.text
    assert "meshes/arm.stl" in chosen("meshes")
    assert "from the folders that you named: assets/.zarray, assets/loop" in caplog.text


def test_a_link_to_a_key_stays_behind_too(caplog):
    Path(".env").write_text("TOKEN=not a real one")
    Path("settings").symlink_to(".env")
    Path("token.json").write_text("{}")
    assert chosen("env.py") == {"env.py", "assets/arm.xml"}
    assert "settings, token.json" in caplog.text
