"""The commands on a stored run: episodes, replay, compare, best, branch, verify, view and export."""

import faulthandler
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import click

from rollcast.analysis.results import Branching, Comparison
from rollcast.cli.options import (
    POOL_OPTIONS,
    check_threshold,
    flags,
    given,
    host_option,
    json_option,
    literal_option,
    moved_python_option,
    output_to_stderr,
    stand_in_option,
    stored_code_options,
    threshold_option,
)
from rollcast.data.entries import Row
from rollcast.errors import InputError, explain, printable
from rollcast.options.settings import VideoOptions
from rollcast.report.terminal import MOST_GROUPS, estimate, policy_name, table_lines

LISTED = 5
POLICY_HELP = "Choose one of a run's policies. Give it once for both runs, or twice for A and then B."
VIDEOS_HELP = "Make side-by-side videos of K lost successes, K gained ones, and the K largest falls in return."


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each line, with every column.")
@click.option("--errors", is_flag=True, help="Only the episodes that could not be played, with their tracebacks.")
@click.option("--failed", is_flag=True, help="Only the episodes that count as failures, which errors do too.")
def episodes(run: str, as_json: bool, errors: bool, failed: bool) -> None:
    """List the episodes of the run folder RUN, in order. It may still be running."""
    from rollcast.tools.stored import open_run

    stored = open_run(run)
    rows = (row for row in (stored.failures() if failed else stored.rows()) if row["error"] or not errors)
    if not (as_json or errors):
        print(f"{'episode':>8} {'seed':>11} {'return':>12} {'length':>8}  outcome")
    for row in rows:
        if as_json:
            print(json.dumps(row))
        elif row["error"] and errors:
            print(*map(printable, row["error"].splitlines()), sep="\n", end="\n\n")
        else:
            print(_row_line(row))


def _row_line(row: Row) -> str:
    from rollcast.data.variation import shown_values

    start = f"{row['episode']:>8} {'' if row['seed'] is None else row['seed']:>11}"
    if row["error"]:
        notes = [f"error: {row['error'].splitlines()[-1].strip()}", row["group"], shown_values(row.get("values", {}))]
        return f"{start} {'':>21}  {printable(', '.join(filter(None, notes)))}"
    outcome = [
        "terminated" if row["terminated"] else "truncated",
        {True: "succeeded", False: "failed", None: ""}[row["success"]],
    ]
    notes = [
        *filter(None, outcome),
        row["group"],
        shown_values(row.get("values", {})),
        *(f"{key}={value}" for key, value in row["info"].items()),
    ]
    return f"{start} {row['return']:>12.2f} {row['length']:>8}  {printable(', '.join(filter(None, notes)))}"


def _show_users_traceback(kind: object, error: BaseException, frames: TracebackType | None) -> None:
    while frames and frames.tb_frame.f_globals.get("__name__") != "rollcast.tools.debugging":
        frames = frames.tb_next
    click.echo(explain(error.with_traceback(frames or error.__traceback__)), err=True)


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option(
    "--out", metavar="FILE", help="A .mp4, .gif or .avi file, or a .frames folder.  [default: RUN/videos/episode-N.mp4]"
)
@stand_in_option
@moved_python_option
@click.option(
    "--policy",
    metavar="SPEC",
    help="If the episode is an error, play it again with this policy, in place of the run's.",
)
@stored_code_options
@flags(*(each.name for each in VideoOptions.options))
def replay(
    run: str, episode: int, out: str | None, env: str | None, python: str | None, policy: str | None, **options: Any
) -> None:
    """Render any EPISODE of the run folder RUN, and print the video's path. By default it has the run's video options.

    An episode that is an error is played again in this process, where breakpoints and pdb work.
    """
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.tools.replayable import OPENING_KEYWORDS
    from rollcast.tools.stored import open_run

    with output_to_stderr(), logging_to_stderr():
        stored = open_run(run, env, python, **{name: options.pop(name) for name in OPENING_KEYWORDS})
        if stored.row(episode)["error"]:
            faulthandler.enable()  # for a crash in native code
            # The error leaves the program, for `python -m pdb` to catch. Otherwise it is shown from the user's code on.
            sys.excepthook = _show_users_traceback
            stored.debug(episode, policy)
            return
        if policy:
            raise InputError(f"Episode {episode} is no error, so its stored actions are replayed. Leave out --policy.")
        path = stored.replay(episode, out, **given(options))
    click.echo(path)


@click.command()
@click.argument("run_a")
@click.argument("run_b", required=False)
@click.option("--policy", multiple=True, metavar="NAME", help=POLICY_HELP)
@json_option
@click.option("--videos", type=int, default=3, show_default=True, metavar="K", help=VIDEOS_HELP)
@click.option(
    "--out", metavar="DIR", help="The folder for the page and the videos.  [default: a new folder under runs/]"
)
@flags("team")
@stand_in_option
@stored_code_options
@threshold_option("--min-difference", "Exit with 3 if B's mean return minus A's is below this.")
@threshold_option(
    "--min-success-difference", "Exit with 3 if B's success rate minus A's is below this, from -1 to 1.", -1, 1
)
def compare(run_a: str, run_b: str | None, as_json: bool, **options: Any) -> None:
    """Compare RUN_B with RUN_A on the episodes that share a seed, or two policies of RUN_A."""
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.tools.compare import compare

    min_return = options.pop("min_difference")
    min_success = options.pop("min_success_difference")
    with output_to_stderr(), logging_to_stderr():
        result = compare.compare(run_a, run_b, **options)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_comparison_lines(result)))
    if (problem := result["different_rules"] or result["unfinished"]) and {min_return, min_success} != {None}:
        raise InputError(problem)
    if result["errors"]["too_many"]:
        check_threshold("With so many errors, the difference", None, min_return)
    check_threshold("The difference", result["difference"]["mean"], min_return)
    check_threshold("The difference in success", result["success"] and result["success"]["difference"], min_success)


def _comparison_lines(result: Comparison) -> Iterator[str]:
    from rollcast.report import sentences as words

    success, returns = result["success"], result["means"] | result["difference"]
    yield words.headline(result)
    for name in "ab":
        yield f"{name.upper():<14}{printable(result[name])}, with {policy_name(result['policies'][name])}"
    if "team" in result:
        yield f"Agents        {printable(', '.join(result['team']))}"
    if success:
        test = "" if success["p_value"] is None else f", p = {success['p_value']:.2g}"
        yield f"Success       A {success['a']:.1%}, B {success['b']:.1%}: {words.change(success, '.1%')}{test}"
    for each in result.get("milestones", ()):
        rates = f"A {each['a']:.1%}, B {each['b']:.1%}: {words.change(each, '.1%')}"
        yield f"Milestone     {printable(each['name'])}: {rates}"
    extent = f", {result['means_extent']}" if result["means_extent"] else ""
    legend = "" if returns["low"] is None else "  [95% intervals]"
    change = words.change(returns | {"difference": returns["mean"]}, ",.2f")
    yield f"Mean return   A {returns['a']:,.2f}, B {returns['b']:,.2f}: {change}{extent}{legend}"
    if result["paired"]:
        counts = "B wins {wins:,}, loses {losses:,} and ties {ties:,}".format(**result)
        counts = "B gains {gained:,} successes and loses {lost:,}".format(**success) if success else counts
        left_out = f"; {result['unpaired']:,} episodes have no partner" if result["unpaired"] else ""
        yield f"Pairs         {result['pairs']:,}: {counts}{left_out}"
    for note in filter(None, [*result["notes"], words.about_errors(result)]):
        yield f"Note          {note}"
    if rows := words.case_rows(result):
        yield from table_lines([*rows[:-1][: MOST_GROUPS + 1], rows[-1]])
        hidden = len(result["cases"]) - MOST_GROUPS
        more = f" --json has {hidden:,} more cases." if hidden > 0 else ""
        yield f"  The cases' intervals hold together at 95%.{more}"
    yield from _episode_lines(result)
    if "folder" in result:
        yield f"Page          {result['folder']}/index.html"


def _episode_lines(result: Comparison) -> Iterator[str]:
    has_changed_success = result["lost"] or result["gained"]
    titles = {"lost": "Lost", "gained": "Gained"} if has_changed_success else {"worst": "Got worse"}
    for kind, title in titles.items():
        for pair in result[kind][:LISTED]:
            video = f"  {result['folder']}/{pair['video']}" if pair["video"] else ""
            what = "{case} episode {episode_b} (seed {seed}): return {return_a:,.2f} to {return_b:,.2f}".format(**pair)
            yield f"{title:<14}{printable(what.lstrip())}{video}"
    for name in "ab":
        for error in [each for each in result["errors"]["first"] if each["side"] == name][:LISTED]:
            what = f"{error['case']} episode {error['episode']}: {error['error'].strip().splitlines()[-1]}"
            yield f"Error in {name.upper()}    {printable(what.lstrip())}"


@click.command()
@click.argument("folders", nargs=-1, required=True)
@click.option("--top", type=int, default=10, show_default=True, metavar="K", help="How many of each task.")
@click.option("--out", metavar="DIR", help="Copy or render their videos into this folder, with a page.")
@json_option
@stored_code_options
def best(folders: tuple[str, ...], top: int, out: str | None, as_json: bool, **opening: Any) -> None:
    """Rank the episodes of every run below FOLDERS, which may be URLs, for each environment and case."""
    from rollcast.report.terminal import page_line
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.tools.best import open_all

    with output_to_stderr(), logging_to_stderr():
        if not (runs := open_all(*folders, **opening)):
            raise InputError("None of the runs can be read. Restore one from a copy, or give another folder.")
        found = runs.best(top) if out is None else runs.write_best(out, top)
    lines = []
    for task, listed in itertools.groupby(found, lambda each: each["task"]):
        rows = [(str(each["rank"]), f"{each['return']:,.2f}", str(each["episode"]), each["run"]) for each in listed]
        lines += [printable(task), *table_lines([("rank", "return", "episode", "run"), *rows])]
    lines.append(page_line(out) if out else "Add --out DIR for their videos.")
    click.echo(json.dumps(found, indent=2) if as_json else "\n".join(lines))


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option("--policy", metavar="SPEC", help="The policy that takes over.  [default: the run's policy]")
@click.option(
    "--points",
    type=int,
    metavar="N",
    help="How many steps to branch from. More are added where success drops.  [default: 9]",
)
@click.option("--tries", type=int, metavar="N", help="How many tries to play from each step.  [default: 20]")
@click.option("--reseed-env", is_flag=True, help="Give the environment new randomness at the branch too.")
@literal_option(
    "--success",
    "WHAT",
    "What counts as success: an info key, a return to reach, or file.py:function.  [default: the run's]",
)
@json_option
@flags("deterministic")
@stored_code_options
@stand_in_option
@moved_python_option
@flags(*POOL_OPTIONS)
def branch(run: str, episode: int, as_json: bool, **options: object) -> None:
    """Find the step after which EPISODE of the run folder RUN could no longer succeed.

    It is replayed to each of several steps, and a policy carries on from there many times.
    """
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.tools import branch

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        result = branch.branch(run, episode, **given(options))
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_branch_lines(result, run)))


def _branch_lines(result: Branching, run: str) -> Iterator[str]:
    from rollcast.report.sentences import branch_sentences

    table = [("from step", "success", "mean return")]
    for point in result["points"]:
        success = estimate(point["success_rate"], point["success_interval"], ".0%")
        table.append((f"{point['step']:,}", success, estimate(point["return"], point["return_interval"])))
    yield from table_lines(table)
    yield from branch_sentences(result)
    for note in result["notes"]:
        yield f"Note     {printable(note)}"
    if result["video"]:
        yield f"Video    {printable(Path(run, result['video']))}"


@click.command()
@click.argument("run")
@click.option("--episodes", type=int, metavar="N", help="Check only N episodes, spread over the cases.  [default: all]")
@click.option("--python", metavar="PATH", help="Replay in this Python, which has another version of the simulator.")
@click.option("--env", metavar="ENV", help="Replay in this environment, in place of the run's.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, with every episode that differs.")
@stored_code_options
@flags(*POOL_OPTIONS)
def verify(run: str, as_json: bool, **options: object) -> None:
    """Replay the stored actions of the run folder RUN, to see whether the simulator has changed.

    The exit status is 3 if any episode differs.
    """
    from rollcast.report.sentences import difference_rows, verification_sentences
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.tools import verify

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        result = verify.verify(run, **given(options))
    lines = list(verification_sentences(result))
    for episode, step, detail, evidence, stored, replayed in difference_rows(result, LISTED)[1:]:
        lines.append(
            f"  Episode {episode}, step {step}: {detail}. The sum of rewards goes from {stored} to {replayed}."
        )
        lines.append(f"    {evidence}")
    if len(result["differing"]) > LISTED:
        lines.append(f"  --json lists the other {len(result['differing']) - LISTED:,}.")
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, lines)))
    sys.exit(3 if result["differing"] else 0)


@click.command()
@click.argument("run")
@host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="The port to listen on; 0 takes a free one.  [default: 8765, if it is free]",
)
@click.option("--open", "show", is_flag=True, help="Open the page in a browser.")
@stored_code_options
@stand_in_option
def view(run: str, host: str, port: int | None, show: bool, **opening: object) -> None:
    """Serve the live page of the run folder RUN, or of a folder of runs, and print its address."""
    import asyncio

    from rollcast.runtime.output import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.tools import view as server

    with logging_to_stderr(), sigterm_as_ctrl_c():
        asyncio.run(server.view(run, host, port, show, opening))


@click.command()
@click.argument("run")
@click.option("--to", required=True, metavar="lerobot|minari|parquet|csv|npz|npy", help="The format, or a plug-in's.")
@click.option("--out", metavar="PATH", help="The file or folder.  [default: under RUN/exports/]")
@literal_option("--best", "K|P%", "Only the best K episodes of each case, or the best P percent.")
@click.option("--successes", is_flag=True, help="Only the episodes that succeeded.")
@click.option("--group", metavar="NAME", help="Only this case, checkpoint or generation.")
@click.option("--name", metavar="ID", help="The Minari data set's name.  [default: the folder's name, with -v0]")
@click.option(
    "--picture",
    multiple=True,
    metavar="[NAME=]SOURCE",
    help="Render this image into each observation, or `none`. Repeatable.  [default: those of the run's --observe]",
)
@click.option("--skip-diverged", is_flag=True, help="Leave out and count the episodes whose replay differs.")
@stand_in_option
@moved_python_option
@stored_code_options
@flags(*POOL_OPTIONS)
def export(run: str, env: str | None, python: str | None, **options: object) -> None:
    """Write the episodes of the run folder RUN in another tool's format, and print the path."""
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.tools.stored import open_run

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        path = open_run(run, env, python).export(**given(options))
    click.echo(path)
