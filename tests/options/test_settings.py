import pydoc
import runpy
import subprocess
import sys

import pytest
from helpers import ROOT, cli_json, ledger, run
from toys import Counter

import rollcast
from rollcast.options.settings import OPTIONS, Settings


def test_the_typed_keywords_and_the_manuals_reference_follow_from_the_declarations():
    for script in ("write_keywords.py", "write_reference.py"):
        for path, text in runpy.run_path(f"{ROOT}/scripts/{script}")["sources"]().items():
            assert path.read_text() == text, "run `make options`"


def test_help_lists_the_keywords_that_each_function_takes():
    run_text, rollout_text = (pydoc.plain(pydoc.render_doc(each)) for each in (rollcast.run, rollcast.Rollout))
    assert [name for name in OPTIONS if f" {name}: " not in run_text] == ["max_lag", "drop_oldest"]
    assert " max_lag: " in rollout_text and " until_decided: " not in rollout_text


def test_the_commands_help_imports_no_numpy():
    program = "import sys; from rollcast.cli.main import main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [("failed", "5", 5), ("clip_when", "100", 100), ("success", "1e2", 100), ("picture", '{"a": 1}', ({"a": 1},))],
)
def test_a_keyword_reads_text_as_its_flag_does(name, text, value):
    assert Settings.from_keywords({name: text}).keywords()[name] == value


def test_a_list_of_environments_is_several_tasks_as_on_the_command_line():
    envs = ["CartPole-v1", "Acrobot-v1"]
    from_command = cli_json("run", *envs, "--episodes=2", "--max-steps=9", "--workers=0", "--best=0")
    assert ledger(run(envs, episodes=2, max_steps=9)) == ledger(from_command)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_lag": 0}, "is for a Rollout"),
        ({"drop_oldest": True}, "is for a Rollout"),
        ({"clip_length": 9}, "does nothing without --clip-when"),
        ({"overlay_style": "beside"}, "does nothing without --overlay"),
        ({"inference_gpus": 1}, "does nothing without --shared-inference"),
        ({"min_return": 1}, "does nothing without --until-decided"),
        ({"resume": "no", "out": "a"}, "True or False"),
        ({"wrapper": "FlattenObservation"}, "wrappers"),
    ],
)
def test_a_keyword_that_would_do_nothing_or_something_else_is_refused(options, words, tmp_path):
    with pytest.raises(rollcast.InputError, match=words):
        run(Counter, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_rollout_refuses_what_only_a_run_can_do():
    with pytest.raises(rollcast.InputError, match=r"follow is for rollcast\.run"):
        rollcast.Rollout(Counter, follow=5)


def test_a_resume_may_change_an_option_whose_partner_it_inherits():
    run(Counter, episodes=2, clip_when=50, clip_length=2, out="a")
    assert run(Counter, episodes=4, clip_length=3, out="a", resume=True).episodes == 4
