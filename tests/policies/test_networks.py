import os
import threading
from pathlib import Path

import pytest
import torch
from helpers import collect, ledger, rows, run
from namespace_cluster import wait_until

import rollcast


def network(inputs, outputs, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 8), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(8, outputs)
    )


def save(module, path, rows=None):
    example = (torch.zeros(rows or 2, module[0].in_features),)
    shapes = None if rows else ({0: torch.export.Dim("rows")},)
    if path.endswith(".onnx"):
        torch.onnx.export(module.eval(), example, path, dynamic_shapes=shapes, verbose=False)
    else:
        torch.export.save(torch.export.export(module.eval(), example, dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize(
    ("path", "rows"), [(None, None), ("a.onnx", None), ("a.onnx", 1), ("a.pt2", None), ("a.pt2", 3)]
)
def test_each_format_acts_as_its_module(path, rows):
    for env, module in (("CartPole-v1", network(4, 2)), ("Pendulum-v1", network(3, 1))):
        policy = save(module, path, rows) if path else module
        episodes, _ = collect(env, policy, count=3, max_steps=10, envs_per_worker=4)
        assert len(episodes) == 3
        for episode in episodes:
            outputs = module.eval()(torch.tensor(episode.observations[:-1])).detach().numpy()
            assert episode.actions == pytest.approx(outputs.argmax(1) if env == "CartPole-v1" else outputs, abs=1e-5)


@pytest.mark.parametrize("path", ["a.onnx", "a.pt2"])
def test_stochastic_play_repeats_and_bad_files_are_named(path):
    save(network(4, 2), path)
    drawn = [ledger(run("CartPole-v1", path, episodes=20, deterministic=False, workers=n)) for n in (0, 1)]
    assert drawn[0] == drawn[1] != ledger(run("CartPole-v1", path, episodes=20))
    with pytest.raises(rollcast.InputError, match="another environment"):
        run("Acrobot-v1", path)
    Path(path).write_bytes(Path(path).read_bytes()[:300])
    with pytest.raises(rollcast.InputError, match="cut off"):
        run("CartPole-v1", path)


def test_checkpoints_play_the_same_episodes_and_a_half_written_one_is_waited_for():
    Path("steps").mkdir()
    late = Path(save(network(4, 2, seed=10), "late.pt2")).read_bytes()
    os.utime(save(network(4, 2, seed=2), "steps/2.pt2"), (0, 0))
    Path("steps/10.pt2").write_bytes(late[:500])

    def finish_writing():
        wait_until(lambda: Path("a/monitor.csv").exists() and len(rows("a")) == 12)
        Path("steps/10.pt2").write_bytes(late)

    (writer := threading.Thread(target=finish_writing)).start()
    summary = run("CartPole-v1", "steps", episodes=12, out="a", best=1)
    writer.join()
    assert [(group["name"], group["episodes"]) for group in summary.groups] == [("2.pt2", 12), ("10.pt2", 12)]
    alone = [row[1:] for path in ("steps/2.pt2", "late.pt2") for row in ledger(run("CartPole-v1", path, episodes=12))]
    assert [row[1:] for row in ledger("a")] == alone
    assert {video["shelf"] for video in summary.videos} == {"", "checkpoints/2.pt2", "checkpoints/10.pt2"}
    assert ledger(run("CartPole-v1", ["steps/2.pt2", "late.pt2"], episodes=12, workers=1)) == ledger("a")
