from pathlib import Path

from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.remote.protocol import changed_keys, of_policy


def test_a_checkpoint_that_is_a_folder_counts_with_its_files():
    def metadata():
        return of_policy(find_policy("random", Settings()), {"checkpoint": "model"})

    Path("model/params").mkdir(parents=True)
    Path("model/params/0").write_text("1")
    before = metadata()
    Path("model/.lock").touch()
    assert changed_keys(before, metadata()) == []
    Path("model/params/0").write_text("2")
    assert changed_keys(before, metadata()) == ["policy_folders_checksum"]
