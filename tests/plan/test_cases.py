import json
from pathlib import Path

import pytest
from helpers import collect, frames, ledger, rows, run
from toys import Counter

import rollcast
from rollcast.data.groups import Case, fill
from rollcast.plan.cases import read_cases

EXPECTED = [
    Case("café", None, {"gravity": 9.5}, {"low": -0.05, "start": "{index}"}, 7, 50, 3, {"prompt": "go, now"}),
    Case("2", "CartPole-v0", {"gravity": 1e-3}),
]
CLEAN = """name,env,env_args.gravity,options.low,options.start,seed,max_steps,episodes,prompt
café,,9.5,-0.05,{index},7,50,3,"go, now"
2,CartPole-v0,1e-3,,,,,,
"""
SEMICOLONS = """Scenarios for review;;;

Name;Environment;Env_Args.Gravity;OPTIONS.LOW;Options.Start;Seed;Step limit;Episodes;Prompt;
café ; ;9,5;-0,05;{index};7,0;50;3;go, now;
;;;;;;;;;
2;CartPole-v0;1,00E-03
"""
FILES = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": ("sep=;\n" + SEMICOLONS).encode("cp1252"),
    "unicode.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "a.jsonl": """{"name": "café", "env_args": {"gravity": 9.5}, "options": {"low": -0.05, "start": "{index}"}, \
"seed": 7, "max_steps": 50, "episodes": 3, "prompt": "go, now"}

{"name": 2, "env": "CartPole-v0", "env_args": {"gravity": 0.001}}""".encode(),
    "a.yaml": """
- name: café
  env_args: {gravity: 9.5}
  options:
    low: -0.05
    start: {index}
  seed: 7
  max_steps: 50
  episodes: 3
  prompt: go, now
- {name: 2, env: CartPole-v0, env_args.gravity: 1e-3}
""".encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_the_same(name):
    Path(name).write_bytes(FILES[name])
    assert read_cases(name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "name,episodes\na,2\n\nb,many", "line 4: episodes must be a whole number"),
        ("a.csv", "name;episodes\na;1.000", "line 2: 1.000 can be read in two ways"),
        ("a.csv", "name,options.x\na,0,5", "line 2: a value has no column"),
        ("a.csv", "name\na\na", "line 3: the name 'a' is used twice"),
        ("a.csv", "name,options.x\na,(10)", "line 2: .10. is a spreadsheet's notation"),
        ("a.csv", "name,options.x\na,#DIV/0!", "line 2: #DIV/0! is a spreadsheet's notation"),
        ("a.csv", "name,episodes\na,1\nTotal,1", "line 3: this looks like a row of totals"),
        ("a.csv", 'name,prompt\na,"open it\nb,close', "line 2: a quote is not closed"),
        ("a.csv", "name,epsiodes\na,1", "Did you mean episodes"),
        ("a.csv", "a,b\n1,2", "no header"),
        ("a.jsonl", '{"name": "a"}\n{"name": }', "line 2: not valid JSON"),
        ("a.yaml", "- name: a\n- name: [", "line 2: not valid YAML"),
        ("a.yaml", "&a [*a]", "nested more than 100 deep"),
        ("a.yaml", "- &a [0, 0, 0, 0, 0, 0]\n- &b [" + "*a," * 500 + "]\n- [" + "*b," * 500 + "]", "too many values"),
        ("a.yaml", "- name: a\n  episodes: 3\n  name: b", "line 3: the key 'name' is given twice"),
        ("a.jsonl", '{"name": "a"}\n{"env_args": {"x": 1, "x": 2}}', "line 2: the key 'x' is given twice"),
        ("a.yaml", "- {name: a, case: b}", "'case' gives the name a second time"),
        *[("a.yaml", f"- {{x: {'[' * depth}{']' * depth}}}", "nested more than 100 deep") for depth in (150, 600)],
        *[("a.json", f'{{"x": {"[" * depth}{"]" * depth}}}', "nested more than 100 deep") for depth in (150, 2000)],
        *[("a.yaml", f"- a: 1\n- x: !!{tag} abc", "line 2: 'abc' cannot be") for tag in ("int", "bool", "timestamp")],
        ("a.yaml", "- x: !custom 1", "line 1: not valid YAML"),
        ("a.yaml", r'- x: "\UFFFFFFFF"', "names no character"),
        ("a.json", '{"x": ' + "1" * 5000 + "}", "too many digits"),
        ("a.csv", "name\0", "not a text file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_gets_a_message_with_its_line(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(rollcast.InputError, match=message):
        read_cases(name)


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.yaml", "- p: [{index}, 2, {index:03}, {index+1}]", {"p": ["{index}", 2, "{index:03}", "{index+1}"]}),
        ("a.yaml", "- prompt: 'level: {index}, go'", {"prompt": "level: {index}, go"}),
        ("a.yaml", '- prompt: "level: {index}, go"', {"prompt": "level: {index}, go"}),
        ("a.yaml", "- prompt: go to - {index}", {"prompt": "go to - {index}"}),
        ("a.yaml", "- goal: NULL", {"goal": None}),
        ("a.yaml", "objects: [a, b]\ngoal: {x: 1}\ncases: [{}]", {"objects": ["a", "b"], "goal": {"x": 1}}),
        ("a.yaml", "shared: {low: &low {x: 1}}\ncases: [{goal: *low}]", {"goal": {"x": 1}}),
        ("a.yaml", "a: &a {x: 1}\nspare: &b {episodes: 4}\ncases: [{<<: *a}]", {"x": 1}),
        ("a.yaml", "- goal:\n    index: null", {"goal": {"index": None}}),
        ("a.csv", 'name,prompt\r"case-1" ,x\r', {"prompt": "x"}),
        ("a.csv", "Task\nname,x\ncase-1,2", {"x": 2}),
        ("a.csv", "prompt\ngo", {"prompt": "go"}),
        ("a.csv", "prompt,speed\nopen,3", {"prompt": "open", "speed": 3}),
        ("a.csv", "prompt,object\nopen,case", {"prompt": "open", "object": "case"}),
        ("a.csv", 'prompt,size\n"say ""hi"" , then go" ,5" ,', {"prompt": 'say "hi" , then go', "size": '5"'}),
    ],
)
def test_free_fields_are_read_as_written(name, text, fields):
    Path(name).write_text(text)
    assert read_cases(name) == [Case("case-1", fields=fields)]


def test_values_are_kept_as_typed():
    Path("a.csv").write_text('Name,Options.maxSpeed\n#1 easy,"[{index}, 2]"\n# a remark\n')
    assert read_cases("a.csv") == [Case("#1 easy", options={"maxSpeed": ["{index}", 2]})]
    Path("a.yaml").write_text("- {name: no, seed: 010}")
    assert read_cases("a.yaml") == [Case("no", seed=10)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"cases": [{"name": 1.10, "x": 1.10}, {"Name": 1.1}, {"name": 1e3}]}'),
        ("a.yaml", "first: &first {name: 1.10}\ncases: [{<<: *first, x: 1.10}, {<<: *first, name: 1.1}, {case: 1e3}]"),
    ],
)
def test_a_list_may_stand_under_cases_and_a_name_is_text(name, text):
    Path(name).write_text(text)
    assert read_cases(name) == [Case("1.10", fields={"x": 1.1}), Case("1.1"), Case("1e3")]


@pytest.mark.parametrize("text", ["- name: 1.10", "- {name: a, name: 1.1}"])
def test_a_run_of_the_first_release_resumes_with_its_stored_cases(text, caplog):
    Path("a.yaml").write_text("- name: '1.1'")  # what that release took the text for
    run(Counter, cases="a.yaml", episodes=3, out="a")
    expected = ledger(run(Counter, cases="a.yaml", episodes=6))
    Path("a.yaml").write_text(text)
    with pytest.raises(rollcast.InputError):
        run(Counter, cases="a.yaml", episodes=6, out="a", resume=True)
    description = json.loads(Path("a/run.json").read_text())
    del description["typed_arguments"]
    Path("a/run.json").write_text(json.dumps(description))
    for cases in ("a.yaml", "absent.yaml", [{"name": "other"}]):
        with pytest.raises(rollcast.InputError, match="--allow-changes goes on with the stored ones"):
            run(Counter, cases=cases, episodes=6, out="a", resume=True)
    for episodes in (4, 6):
        resumed = run(Counter, cases="a.yaml", episodes=episodes, out="a", resume=True, allow_changes=True)
        assert ledger(resumed) == expected[:episodes]
    assert "the cases that it stored" in caplog.text


class Tasks(Counter):
    def reset(self, *, seed=None, options=None):
        self.start = (options or {}).get("start")
        return super().reset(seed=seed)

    def info(self):
        return {"start": self.start, "success": self.start == 1}


class ReadsPrompt:
    def __init__(self, *spaces):
        pass

    def act(self, observations, context):
        return rollcast.Decision(
            [0] * len(observations), {"prompt": [len(case.get("prompt", "")) for case in context.cases]}
        )


CASES = [
    {
        "name": "../short",
        "env_args": {"length": "{index+1}"},
        "options": {"start": "{index}"},
        "episodes": 20,
        "prompt": "n{index}",
    },
    {"name": "fixed", "seed": 40, "max_steps": 4, "episodes": 3},
    {"name": "pole", "env": "CartPole-v1", "episodes": 5},
]


@pytest.mark.slow
def test_each_case_is_played_summarised_and_rendered_on_its_own_terms():
    episodes, rollout = collect(
        Tasks, ReadsPrompt, count=None, cases=CASES, record="start", best=1, failed=1, workers=2
    )
    short, fixed, pole = episodes[:20], episodes[20:23], episodes[23:]
    assert [(e.length, e.info["start"], e.extras["prompt"][0]) for e in short] == [
        (n + 1, n, len(f"n{n}")) for n in range(20)
    ]
    assert [(e.seed, e.length, e.truncated) for e in fixed] == [(40, 4, True), (41, 4, True), (42, 4, True)]
    assert [(e.group, e.observations.shape[1]) for e in pole] == [("pole", 4)] * 5
    summary = rollout.summary
    assert [(g["name"], g["episodes"], g["success_rate"]) for g in summary.groups] == [
        ("../short", 20, 0.05),
        ("fixed", 3, 0),
        ("pole", 5, None),
    ]
    best = {video["shelf"]: video["episode"] for video in summary.videos if video["kind"] == "best"}
    for shelf, members in {"": episodes, "cases/short": short, "cases/fixed": fixed, "cases/pole": pole}.items():
        assert best[shelf] == max(members, key=lambda episode: episode.return_).number
    assert len(frames(rollcast.open(rollout.folder, env=Tasks).replay(11))) == 13


def test_the_key_of_the_list_may_have_capitals_and_cases_that_are_no_list_are_refused():
    Path("a.json").write_text('{"seed": 5, "Cases": [{"name": "a"}, {"name": "b"}]}')
    assert read_cases("a.json") == [Case("a", seed=5), Case("b", seed=5)]
    assert read_cases("a.json", rules=1) == [Case("a"), Case("b")]
    Path("a.json").write_text('{"cases": {"a": {"seed": 1}, "b": {}}}')
    with pytest.raises(rollcast.InputError, match="expected a list of cases"):
        read_cases("a.json")


@pytest.mark.slow
def test_a_run_with_cases_extends_and_refuses_other_cases():
    cases = [{"name": "a"}, {"name": "b", "env_args": {"length": 2}}]
    run(Counter, cases=cases, episodes=3, out="a")
    run(Counter, cases=cases, episodes=5, out="a", resume=True)
    whole = run(Counter, cases=cases, episodes=5, workers=2)
    assert sorted(row[1:] for row in ledger("a")) == sorted(row[1:] for row in ledger(whole))
    assert [row["group"] for row in rows("a")] == list("aaabbbaabb")
    with pytest.raises(rollcast.InputError, match="cases"):
        run(Counter, cases=cases[:1], out="a", resume=True)


def test_a_list_under_another_key_is_refused():
    Path("a.json").write_text('{"tasks": [{"seed": 1}, {"seed": 2}]}')
    Path("a.yaml").write_text("tasks: [{seed: 1}, {seed: 2}]")
    for name in ("a.json", "a.yaml"):
        with pytest.raises(rollcast.InputError, match=r"under (the key )?.cases"):
            read_cases(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["café", "Größe", "ü", "5 €", "pay €5", "Lego™", "naïve\u2019s"])
def test_each_documented_encoding_is_read(encoding, name):
    for padding in ("", "x"):  # an even number of bytes could be UTF-16 too
        Path("a.csv").write_text(f"name\n{name}{padding}\n", encoding)
        assert read_cases("a.csv") == [Case(name + padding)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_that_looks_odd_is_decoded_like_any_other(encoding):
    texts = {"a.json": '[{"name":"€5"}]', "a.yaml": "- {name: €5}", "a.csv": "# “€”\nname\n€5\n"}
    for name, text in texts.items():
        Path(name).write_text(text, encoding)
        assert read_cases(name) == [Case("€5")]


def test_a_name_is_the_same_in_either_unicode_form():
    assert read_cases([{"name": "cafe\u0301"}]) == [Case("caf\u00e9")]
    assert read_cases([{"name": "cafe\u0301"}], rules=1) == [Case("cafe\u0301")]


@pytest.mark.parametrize("row", [",m/s", "unit,m/s", ",knots", "-,(kg)", "[-],[N]", "text,metres"])
def test_a_row_of_units_is_refused(row):
    Path("a.csv").write_text(f"name,env_args.wind\n{row}\ncalm,0\nstorm,9.5\n")
    with pytest.raises(rollcast.InputError, match="row of units"):
        read_cases("a.csv")


@pytest.mark.parametrize("word", ["random", "n/a", "-"])
def test_a_first_case_with_a_word_where_others_have_numbers_stays_a_case(word):
    Path("a.csv").write_text(f"name,env_args.wind\nS,{word}\ncalm,0\nstorm,9.5\n")
    assert [case.env_args["wind"] for case in read_cases("a.csv")] == [word, 0, 9.5]


@pytest.mark.parametrize("beside", ["more: [{name: b}]", "defaults: {env_args: {mass: 3}}"])
def test_cases_or_settings_beside_the_list_that_would_be_left_out_are_refused(beside):
    Path("a.yaml").write_text(f"{beside}\ncases: [{{name: a}}]")
    with pytest.raises(rollcast.InputError, match=beside.split(":")[0]):
        read_cases("a.yaml")


def test_settings_beside_the_list_apply_to_every_case():
    Path("a.yaml").write_text(
        "env_args: {wind: 1, mass: 2}\nmax_steps: 9\nprompt: go\ngoal: 3\n"
        "cases: [{name: a}, {name: b, max_steps: 3, env_args: {wind: 5}}]"
    )
    shared = {"fields": {"prompt": "go", "goal": 3}}
    assert read_cases("a.yaml") == [
        Case("a", env_args={"wind": 1, "mass": 2}, max_steps=9, **shared),
        Case("b", env_args={"wind": 5, "mass": 2}, max_steps=3, **shared),
    ]


def test_the_index_is_filled_in_inside_a_tuple():
    assert fill({"start": ("{index+1}", ["{index}"], 2)}, 4) == {"start": (5, [4], 2)}


def test_a_row_that_may_be_switched_off_is_refused_unless_it_is_quoted():
    Path("a.csv").write_text("name,episodes\neasy,2\n# hard,3\n")
    with pytest.raises(rollcast.InputError, match="line 3: it may be a remark"):
        read_cases("a.csv")
    Path("a.csv").write_text('name,episodes\neasy,2\n"# hard",3\n')
    assert [case.name for case in read_cases("a.csv")] == ["easy", "# hard"]
