"""The summary as a person reads it."""

import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rollcast.analysis.results import Summary
from rollcast.data.entries import AgentResults, PolicyResults
from rollcast.errors import printable

LISTED, MOST_GROUPS = 12, 60


def short_path(path: str | Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if "://" in str(path) or relative.startswith("..") else relative


def policy_name(name: str) -> str:
    """Runs store absolute paths."""
    return printable(short_path(name) if os.path.isabs(name) else name)


def estimate(value: float | None, interval: list[float] | None, form: str = ",.2f") -> str:
    if value is None:
        return "-"
    return f"{value:{form}}" + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def table_lines(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first column has names, and the others figures."""
    table = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _group_lines(groups: Sequence[PolicyResults]) -> Iterator[str]:
    from rollcast.analysis.counting import over_how_many

    table = [("", "episodes", "errors", "mean return", "success")] if groups else []
    for group in groups[:MOST_GROUPS]:
        mean = (
            f"{estimate(group['return']['mean'], group['return']['intervals']['mean'])} {over_how_many(group)}".strip()
        )
        success = estimate(group["success_rate"], group["success_interval"], ".1%")
        if rates := group["success_rates"]:
            success += " ({end:.1%} at the end, {any:.1%} at any step)".format(**rates)
        table.append((group["name"], f"{group['episodes']:,}", f"{group['errors']:,}", mean, success))
    yield from table_lines(table)
    if len(groups) > MOST_GROUPS:
        yield f"  and {len(groups) - MOST_GROUPS:,} more in summary.json"


def _agent_lines(agents: list[AgentResults]) -> Iterator[str]:
    from rollcast.analysis.summary import agent_table

    yield from table_lines(agent_table(agents[:MOST_GROUPS]) if agents else [])
    if len(agents) > MOST_GROUPS:
        yield f"  and {len(agents) - MOST_GROUPS:,} more in summary.json"


def _protocol_lines(summary: Summary) -> Iterator[str]:
    if found := summary.normalised:
        aggregates = "mean {mean:.3f}, median {median:.3f}, IQM {iqm:.3f}".format(**found)
        yield f"Scores   normalised over {len(found['cases']):,} case(s): {aggregates}"
    if protocol := summary.protocol:
        count = len(protocol["deviations"])
        yield f"Protocol {printable(protocol['name'])}, with {f'{count} deviation(s):' if count else 'no deviation'}"
        yield from (f"         {printable(deviation)}" for deviation in protocol["deviations"])


def milestone_table(summary: Summary) -> list[list[str]]:
    """With a row for each policy. It is empty if the run has no milestones."""
    if not summary.milestones:
        return []
    table = [["Milestone", *(each["name"] for each in summary.milestones)]]
    whole = [("", summary.milestones)]
    for name, own in [(each["name"], each["milestones"]) for each in summary.policies[:MOST_GROUPS]] or whole:
        table.append([name, *(estimate(each["rate"], each["interval"], ".1%") for each in own)])
    return table


def closing_lines(summary: Summary) -> Iterator[str]:
    folder = short_path(summary["folder"])
    state = "" if summary["status"] == "finished" else f"{summary['status'].capitalize()} after "
    pace = f" in {summary['seconds']:.1f} s ({summary['steps_per_second']:,.0f} steps/s)" if summary["seconds"] else ""
    noun = "episode" if summary["episodes"] == 1 else "episodes"
    yield f"{state}{summary['episodes']:,} {noun}, {summary['steps']:,} steps{pace}"
    yield from list(headline_lines(summary)) or _pooled_lines(summary)
    yield from _protocol_lines(summary)
    yield from table_lines(milestone_table(summary))
    yield from _agent_lines(summary.get("agents", []))
    yield f"Policy   {_policy(summary)}"
    for pattern, name in summary.get("policy_for", {}).items():
        yield f"         for {printable(pattern)}: {policy_name(name)}"
    if requests := summary.get("requests"):
        count = requests["per_episode"]
        milliseconds = 1000 * requests["latency"]
        yield f"Requests {count:,.1f} an episode, answered in {milliseconds:,.1f} ms on average"
    for warning in summary["warnings"]:
        yield f"Warning  {printable(warning)}"
    yield from _result_lines(summary)
    if summary["errors"]:
        command = f"rollcast episodes {shlex.quote(folder)} --errors"
        yield f"Errors   {summary['errors']:,} episode(s) could not be played. See: {command}"
    if audit := summary["audit"]:
        yield f"Audit    {audit['checked']}"
    if shares := [f"{name} {share:.0%}" for name, share in summary["time_shares"].items() if share >= 0.005]:
        yield f"Time     {', '.join(shares)}"
    if summary["hint"]:
        yield f"Hint     {summary['hint']}"
    yield from _video_lines(summary, folder)
    if summary["tables"]:
        yield f"Tables   {', '.join(os.path.join(folder, table) for table in summary['tables'])}"
    for plot in summary["plots"]:
        yield f"Plot     {os.path.join(folder, plot)}"
    yield page_line(folder)
    advice = " (continue it with --resume)" if summary["status"] == "interrupted" else ""
    yield f"Run      {folder}{advice}"


def page_line(folder: str) -> str:
    file = "" if "://" in folder else f"{os.path.join(folder, 'index.html')}, or: "
    return f"Page     {file}rollcast view {shlex.quote(folder)}"


def headline_lines(summary: Summary) -> Iterator[str]:
    from rollcast.report.headline import headline

    for figure in headline(summary):
        note = f" ({printable(', '.join(filter(None, [figure.note, figure.extent])))})" if figure.note else ""
        yield f"{figure.label} {estimate(figure.value, figure.interval, figure.form)}{note}"


def _pooled_lines(summary: Summary) -> Iterator[str]:
    from rollcast.analysis.counting import over_how_many
    from rollcast.report.headline import success_words, why_no_estimate

    if reason := why_no_estimate(summary):
        yield f"Return   no estimate: {reason}"
    elif summary["episodes"]:
        returns, extent = summary["return"], over_how_many(summary)
        mean, median, iqm, std = (
            estimate(returns[name], returns["intervals"][name]) for name in ("mean", "median", "iqm", "std")
        )
        legend = "  [95% intervals]" if returns["intervals"]["mean"] else ""
        yield f"Return   mean {mean}, median {median}, IQM {iqm}{extent and f', {extent}'}"
        yield f"         std {std}, from {returns['min']:,.2f} to {returns['max']:,.2f}{legend}"
    if summary["success_rate"] is not None:
        when = success_words(summary, summary["success_when"])
        yield f"Success  {estimate(summary['success_rate'], summary['success_interval'], '.1%')} {when}"


def _result_lines(summary: Summary) -> Iterator[str]:
    from rollcast.report.headline import decision_sentence, notes
    from rollcast.report.sentences import varied_sentences
    from rollcast.report.tables import tables

    benchmark, decision, groups = summary["benchmark"], summary["decision"], summary["groups"]
    if not benchmark or len(groups) <= LISTED:
        yield from _group_lines(groups)
    if not benchmark and 0 < len(summary["policies"]) < len(groups):
        yield from _group_lines(summary["policies"])
    if benchmark:
        for caption, rows in tables(benchmark).items():
            yield caption
            yield from table_lines([row[:LISTED] for row in rows[: MOST_GROUPS + 1]])
            if len(rows) > MOST_GROUPS + 1 or len(rows[0]) > LISTED:
                yield "  and more in the tables' files"
    if summary["curves"]:
        yield f"Curves   {len(summary['curves']):,} against training steps, on the page and in TensorBoard"
    sentences = list(varied_sentences(summary["varied"])) if summary["varied"] else []
    for place, sentence in enumerate(sentences[:MOST_GROUPS]):
        yield f"{'' if place else 'Varied':<9}{printable(sentence)}"
    if decision:
        yield f"Decision {printable(decision_sentence(decision))} All intervals are anytime-valid."
    for note in notes(summary):
        yield f"Note     {printable(note)}"


def _policy(summary: Summary) -> str:
    names = ", ".join(map(policy_name, summary["policy"].split(", ")))
    if not (details := summary["policy_details"]):
        return names
    way = "deterministic" if details["deterministic"] else "stochastic"
    files = details.get("files") and f"with {', '.join(details['files'])}"
    facts = [details.get("algorithm"), way, details.get("normalised") and "normalised", files]
    return printable(f"{names} ({', '.join(filter(None, facts))})")


def _video_lines(summary: Summary, folder: str) -> Iterator[str]:
    videos = summary["videos"]
    for video in videos[:LISTED]:
        is_displaced = not video["rank"] and video["kind"] != "every"
        label = "Earlier" if is_displaced else f"{video['kind'].capitalize()} {video['rank'] or ''}"
        passed = f", passed {printable(video['passed'])}" if "passed" in video else ""
        yield f"{label:<8} {printable(os.path.join(folder, video['path']))}  (return {video['return']:,.2f}{passed})"
    if len(videos) > LISTED:
        yield f"         and {len(videos) - LISTED:,} more under {os.path.join(folder, 'videos')}"
    for grid in summary["grids"][:LISTED]:
        yield f"Grid     {printable(os.path.join(folder, grid))}"
    if summary["clips"]:
        yield f"Clips    {len(summary['clips']):,} in {os.path.join(folder, 'videos', 'clips')}"
    for reason, missing in groupby(summary["missing_videos"][:LISTED], key=lambda video: video["reason"]):
        yield f"No video of episode {', '.join(str(video['episode']) for video in missing)}: {reason}"
