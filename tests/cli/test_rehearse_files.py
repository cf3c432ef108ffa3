"""What `liveloop rehearse` makes of its files and flags, all before a model loads."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from liveloop_cli.main import _parser, main
from liveloop_cli.rehearse.command import read_plan
from liveloop_cli.rehearse.files import read_examples
from liveloop_core.imports import tables

ROWS = [("Où est ma carte, svp ?", "cards"), ('He said "no"; why?', "débit"), ("Two\nlines", "cards")]
CLEAN = 'text,desk\n"Où est ma carte, svp ?",cards\n"He said ""no""; why?",débit\n"Two\nlines",cards\n'
SEMICOLONS = 'text;desk\nOù est ma carte, svp ?;cards\n"He said ""no""; why?";débit\n"Two\nlines";cards\n'
OBJECTS = [{"text": text, "desk": desk} for text, desk in ROWS]
LINES = "\n".join(map(json.dumps, OBJECTS))
COLUMNS = ["--input=text", "--label=desk"]


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def parquet(table):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def numbered(labels, count):
    return "text,desk\n" + "".join(f"row {at},{labels[at % len(labels)]}\n" for at in range(count))


def plan_of(*line):
    return read_plan(_parser().parse_args(["rehearse", "--model=any", *map(str, line), *COLUMNS]))


def refusal(capsys, *line):
    """The model does not exist, so a refusal that came after loading it would say that."""
    assert main(["rehearse", *map(str, line), *COLUMNS]) == 2
    return capsys.readouterr().err


SAVED = {
    "clean.csv": CLEAN,
    "excel-utf8.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel-europe.csv": ("sep=;\n" + SEMICOLONS + ";\n;\n").replace("\n", "\r\n").encode("cp1252"),
    "excel-unicode.txt": CLEAN.replace(",desk", "\tdesk").replace('",', '"\t').encode("utf-16"),
    "excel-mac.csv": CLEAN.replace("\n", "\r").encode("macroman"),
    "titled.csv": 'Tickets, by desk\n"Exported" today,\n,\n' + CLEAN + "Total,\n",
    "typed.csv": CLEAN.replace("text,desk", "Text , DESK ,").replace(",cards\n", ", cards ,\n  \n"),
    "pasted.csv": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}").replace(" ?", "\N{NO-BREAK SPACE}?"),
    "joined.csv": CLEAN.replace('"Two', 'text,desk\n"Two'),
    "clean.jsonl": LINES,
    "windows.jsonl": (LINES + "\n \n").replace("\n", "\r\n").encode("utf-8-sig"),
    "pasted.jsonl": "```jsonl\n// tickets\n" + LINES.replace("}\n", "},\n").replace('"}', '", }') + "\n```",
    "list.json": json.dumps(OBJECTS, indent=2),
    "clean.parquet": parquet(pyarrow.Table.from_pylist(OBJECTS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name, tmp_path):
    notes = []
    examples = read_examples(write(tmp_path, name, SAVED[name]), "text", "desk", notes)
    assert [(example.input, example.label) for example in examples] == ROWS
    expected = {"excel-europe.csv": "windows-1252", "excel-mac.csv": "macroman", "titled.csv": "from line 9"}
    assert [expected[name] in note for note in notes] == [True] * (name in expected)


REFUSED = {
    "missing.csv": (
        "Tickets\n\nid;message;desk\n1;a;b\n",
        "no column 'text'. Its columns are 'id', 'message'",
    ),
    "both-missing.csv": ("Tickets\nid,message\n1,a;b;c\n", "Its columns are 'id', 'message'"),
    "missing.jsonl": ('{"message": "a", "desk": "b"}', "Its columns are 'message', 'desk'"),
    "missing.parquet": (parquet(pyarrow.table({"text": ["a"]})), "no column 'desk'. Its columns are 'text'"),
    "twice.csv": ("text,desk,desk\na,b,c\n", "2 of its columns are named 'desk'"),
    "unquoted.csv": ("text,desk\na,b\nwell, hello,b\n", "line 3 has 3 cells, and the header 2"),
    "unquoted-padded.csv": ("text,desk,\na,b,\nwell, hello,b\n", "line 3 has 3 cells, and the header 2"),
    "unclosed.csv": ('text,desk\n"a,b\nc,d\n', "line 2 has a quote that does not close"),
    "empty.csv": ("", "it has no rows"),
    "header.csv": ("text,desk\n", "it has no rows"),
    "unlabelled.csv": ("text,desk\na,\n", "every row has an empty"),
    "one-row.csv": ("text,desk\na,b\n", "too few rows"),
    "one-label.csv": (numbered(["a"], 9), "nothing to choose"),
    "many-labels.csv": (numbered(range(257), 257), "257 distinct labels"),
    "long-labels.csv": (numbered(["a", "b" * 1025], 9), "needs --score"),
    "broken.jsonl": (LINES + "\n{", "line 4 is not JSON"),
    "surrogate.jsonl": ('{"text": "\\ud800", "desk": "a"}', "line 1 is not JSON"),
    "number.jsonl": ("7", "line 1 is not a JSON object"),
    "nested.jsonl": ('{"text": ["a"], "desk": "b"}', "line 1: 'text' must be text or a number"),
    "text.parquet": (CLEAN, "cannot be read as Parquet"),
    "book.xlsx": (b"PK", "must end in .csv"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(name, tmp_path, capsys):
    content, cause = REFUSED[name]
    assert cause in refusal(capsys, "--model=any", write(tmp_path, name, content))


def test_sizes_are_limited(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 5000)
    monkeypatch.setattr(tables, "MAX_ROWS", 50)
    packed = parquet(pyarrow.table({"text": ["a" * 500] * 40, "desk": ["a", "b"] * 20}))
    assert "more than 50 rows" in refusal(capsys, "--model=any", write(tmp_path, "a.csv", numbered("ab", 51)))
    assert "larger than" in refusal(capsys, "--model=any", write(tmp_path, "a.csv", numbered("ab", 900)))
    assert "unpacks to more" in refusal(capsys, "--model=any", write(tmp_path, "a.parquet", packed))


def test_labels_that_are_numbers_or_spelled_two_ways_make_one_choice(tmp_path, capsys):
    labels = [1, 1.0, "1.0", 1.5, True, "cash", "cash", "Cash", "cash.", "a-b", "a\N{EN DASH}b", None]
    rows = "\n".join(json.dumps({"text": at, "desk": label}) for at, label in enumerate(labels))
    task = plan_of(write(tmp_path, "rows.jsonl", rows)).task
    assert task.options["structured_outputs"] == {"choice": ["1", "1.5", "a-b", "cash", "true"]}
    assert {example.label for example in [*task.train, *task.test]} == {"1", "1.5", "a-b", "cash", "true"}
    assert task.introduction == [
        {"role": "system", "content": "Answer with one of: 1, 1.5, a-b, cash, true."}
    ]
    assert "the label 'Cash' is read as 'cash'" in capsys.readouterr().out


def test_a_seeded_fifth_is_held_out_and_no_input_is_on_both_sides(tmp_path):
    path = write(tmp_path, "rows.csv", numbered("ab", 50) * 2)
    first, again, other = (plan_of(path, f"--seed={seed}").task for seed in (0, 0, 1))
    assert (len(first.train), len(first.test)) == (80, 20)
    assert not {example.input for example in first.train} & {example.input for example in first.test}
    assert first.test == again.test != other.test


def test_a_test_file_is_sampled_and_its_own_labels_are_among_the_choices(tmp_path, capsys):
    train = write(tmp_path, "train.csv", numbered("ab", 4))
    plan = plan_of(train, "--test", write(tmp_path, "test.csv", numbered("abc", 30)), "--test-rows=10")
    assert (plan.users.answers, len(plan.task.test)) == (4, 10)
    assert plan.task.options["structured_outputs"] == {"choice": ["a", "b", "c"]}
    told = capsys.readouterr().out
    assert "no feedback teaches them: c" in told and "flatter the score: 4" in told


def test_many_labels_make_free_text_which_a_function_scores(tmp_path):
    write(tmp_path, "score.py", "def f(answer, row): return (answer in row['text']) / 2, 'too short'")
    task = plan_of(
        write(tmp_path, "rows.csv", numbered(range(300), 300)), f"--score={tmp_path}/score.py:f"
    ).task
    assert (task.options, task.introduction) == ({"max_tokens": 16}, [])
    assert [task.score(answer, task.test[0]) for answer in ("row", "column")] == [0.5, 0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(answer, row): return row['other']", "KeyError: 'other' (score.py, line 1)"),
        ("def f(answer, row): raise SystemExit", "SystemExit"),
        ("def f(answer, row): return 2", "returned 2 for"),
        ("def f(answer, row): return float('nan')", "returned nan"),
        ("def f(answer, row): return '1'", "returned '1'"),
        ("def f(answer, row): return 1, 1", "returned (1, 1)"),
        ("def f(answer, row): pass", "returned None"),
        ("def f(answer): return 1", "must take two arguments"),
        ("def g(answer, row): return 1", "no function named f"),
        ("import nowhere", "No module named 'nowhere'"),
    ],
)
def test_a_broken_score_function_is_named(source, cause, tmp_path, capsys):
    rows = write(tmp_path, "rows.csv", CLEAN)
    assert cause in refusal(capsys, "--model=any", rows, f"--score={write(tmp_path, 'score.py', source)}:f")


def test_the_policy_must_be_one_language_policy(tmp_path, capsys):
    rows = write(tmp_path, "rows.csv", CLEAN)
    pole = '[policies.pole]\nkind = "control"\nenv = "CartPole-v1"\n'
    assert "needs a language policy" in refusal(capsys, write(tmp_path, "a.toml", pole), rows)
    two = pole + "".join(f'[policies.{name}]\nkind = "language"\nmodel = "any"\n' for name in "ab")
    config = write(tmp_path, "b.toml", two)
    assert "language policies: a, b" in refusal(capsys, config, rows)
    assert "language policies: a, b" in refusal(capsys, config, rows, "--policy=pole")
    assert main(["rehearse", str(config), str(rows), *COLUMNS, "--policy=b", "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["train_rows"] == 2
