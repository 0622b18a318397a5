"""The benchmark's tables: as rows of text for the terminal and the page, and as files for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rollcast.analysis.benchmark import Score
from rollcast.analysis.counting import over_how_many
from rollcast.data.entries import Algorithm, Benchmark, Estimate, Interval, OverSeeds
from rollcast.errors import printable
from rollcast.recording import run_folder as files

Rows = list[list[str]]  # the first has the headings
AGGREGATES = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}


def tables(benchmark: Benchmark) -> dict[str, Rows]:
    """By caption."""
    tasks = benchmark["tasks"]
    scaled = sum(task["high"] > task["low"] for task in tasks)
    over = "all tasks" if scaled == len(tasks) else f"{scaled} of the {len(tasks)} tasks"
    found = {
        "By task: mean ± standard deviation (training seeds)": _task_rows(benchmark),
        f"Normalised scores over {over} [95% bootstrap interval]": _aggregate_rows(benchmark),
        "Probability that a seed of A beats one of B on a task [95% bootstrap interval]": _improvement_rows(benchmark),
    }
    return {caption: rows for caption, rows in found.items() if len(rows) > 1}


def _task_rows(benchmark: Benchmark) -> Rows:
    rows = [["Task", *(each["name"] for each in benchmark["algorithms"])]]
    for task in benchmark["tasks"]:
        cells = [each["tasks"].get(task["name"]) for each in benchmark["algorithms"]]
        size = max(abs(cell["mean"]) for cell in cells if cell)
        form = ".1%" if task["measure"] == "success" else ",.1f" if size >= 10 else ".3f" if size >= 0.1 else ".3g"
        rows.append([task["name"], *(_cell(cell, form) if cell else "-" for cell in cells)])
    return rows


def _cell(cell: OverSeeds, form: str) -> str:
    spread = "" if cell["std"] is None else f" ± {cell['std']:{form}}"
    return f"{cell['mean']:{form}}{spread} ({len(cell['seeds'])}) {over_how_many(cell)}".strip()


def _estimate(estimate: Estimate) -> str:
    interval = " [{:.3f}, {:.3f}]".format(*estimate["interval"]) if estimate["interval"] else ""
    return f"{estimate['value']:.3f}{interval}"


def _aggregates(algorithm: Algorithm) -> dict[str, Estimate]:
    found = algorithm["iqm"], algorithm["mean"], algorithm["median"], algorithm["optimality_gap"]
    return {name: each for name, each in zip(AGGREGATES, found, strict=True) if each}


def _aggregate_rows(benchmark: Benchmark) -> Rows:
    complete = {each["name"]: found for each in benchmark["algorithms"] if (found := _aggregates(each))}
    rows = [[name, *map(_estimate, found.values())] for name, found in complete.items()]
    return [["Algorithm", *AGGREGATES.values()], *rows]


def _improvement_rows(benchmark: Benchmark) -> Rows:
    rows = [[f"{each['a']} over {each['b']}", _estimate(each)] for each in benchmark["improvements"]]
    return [["A over B", "Probability"], *rows]


def write_tables(folder: Path, benchmark: Benchmark | None, scores: Sequence[Score]) -> list[str]:
    """Gives the files' paths in the run folder."""
    texts = {"scores.csv": _csv(map(_score_record, scores))} if scores else {}
    if benchmark:
        texts |= {"results.md": _markdown(benchmark), "results.tex": _latex(benchmark)}
        texts["results.csv"] = _csv(_result_records(benchmark))
    for name, text in texts.items():
        (folder / files.TABLES).mkdir(exist_ok=True)
        with files.replacing(folder / files.TABLES / name, durable=False) as file:
            file.write(text.encode(errors="replace"))
    return [f"{files.TABLES}/{name}" for name in sorted(texts)]


def _remarks(benchmark: Benchmark) -> list[str]:
    return [*benchmark["warnings"], *benchmark["notes"]]


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _markdown(benchmark: Benchmark) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))

    parts = []
    for caption, (headings, *rows) in tables(benchmark).items():
        lines = [f"| {' | '.join(map(text, row))} |" for row in (headings, *rows)]
        lines.insert(1, "|---|" + "---:|" * (len(headings) - 1))
        parts += [f"**{caption}**", "\n".join(lines)]
    return "\n\n".join([*parts, *map(text, _remarks(benchmark))]) + "\n"


def _latex(benchmark: Benchmark) -> str:
    def text(cell: str) -> str:
        escaped = _one_line(cell).translate(str.maketrans(LATEX))
        return re.sub(r"(^|\{\[\}|, )-(?=\d)", r"\1$-$", escaped)

    lines = [r"% Needs \usepackage{booktabs}", *(f"% {_one_line(note)}" for note in _remarks(benchmark))]
    for caption, rows in tables(benchmark).items():
        headings, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
        lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{text(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", headings, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _score_record(score: Score) -> dict[str, object]:
    training, (low, high) = score.training, score.interval or (None, None)
    names = {"algorithm": training.algorithm, "task": training.task, "seed": training.seed, "steps": training.steps}
    figures = {"score": score.value, "low": low, "high": high, "episodes": score.episodes, "errors": score.errors}
    return {**names, "policy": score.policy, "measure": score.measure, **figures}


def _result_records(benchmark: Benchmark) -> Iterable[dict[str, object]]:
    """A row for each algorithm and task, and then one for each aggregate, which has no task."""

    def record(
        name: str, task: str, measure: str, value: float, interval: Interval, **more: object
    ) -> dict[str, object]:
        low, high = interval or (None, None)
        return {"algorithm": name, "task": task, "measure": measure, "value": value, "low": low, "high": high} | more

    measures = {task["name"]: task["measure"] for task in benchmark["tasks"]}
    for each in benchmark["algorithms"]:
        for task, cell in each["tasks"].items():
            spread = {"std": cell["std"], "seeds": len(cell["seeds"]), "note": over_how_many(cell)}
            yield record(each["name"], task, measures[task], cell["mean"], cell["interval"], **spread)
    for each in benchmark["algorithms"]:
        yield from (record(each["name"], "", name, **found) for name, found in _aggregates(each).items())
    for pair in benchmark["improvements"]:
        yield record(pair["a"], "", f"improvement over {pair['b']}", pair["value"], pair["interval"])


def _csv(records: Iterable[dict[str, object]]) -> str:
    records, text = list(records), io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    for record in records:
        cells = (printable(value) if isinstance(value, str) else value for value in record.values())
        writer.writerow(dict(zip(record, map(as_csv_cell, cells), strict=True)))
    return text.getvalue()


def as_csv_cell(value: object) -> object:
    """A spreadsheet would run a text that begins like a formula."""
    is_formula = isinstance(value, str) and re.match(r"(?!-[\d.]+$)(\s*[=+\-@]|[\t\r])", value)
    return f"'{value}" if is_formula else value
