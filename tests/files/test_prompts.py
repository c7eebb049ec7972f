import json

import pytest

from foredraft import InputError
from foredraft.files.prompts import PromptRow, read_prompts

HELLO = [{"role": "user", "content": "Hello"}]


def read(tmp_path, *rows):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n\n".join(map(json.dumps, rows)))
    return list(read_prompts(path))


def test_questions_prompts_and_conversations_may_share_a_file(tmp_path):
    rows = read(
        tmp_path,
        {"question_id": 81, "category": "writing", "turns": ["One", "Two"]},
        {"prompt": "Fix it", "prediction": "fixed"},
        {"id": "x", "messages": [{"Role": "user", "Content": "Hello"}]},
        {"id": 0, "prompt": HELLO},
        {"id": 7.0, "prompt": None, "question": "Why?"},
    )
    assert rows == [
        PromptRow(81, 1, "writing", ["One", "Two"]),
        PromptRow(2, 3, turns=["Fix it"], prediction="fixed"),
        PromptRow("x", 5, messages=HELLO),
        PromptRow(0, 7, messages=HELLO),
        PromptRow(7, 9, turns=["Why?"]),
    ]
    assert [row.prompt for row in rows] == ["One", "Fix it", HELLO, HELLO, "Why?"]


def test_a_cell_may_hold_its_turns_as_json(tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text('Question ID;Turns\n007;"[""One"", ""Two""]"\n8;[Draft] Three\n')
    assert [(row.id, row.turns) for row in read_prompts(path)] == [("007", ["One", "Two"]), ("8", ["[Draft] Three"])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"turns": []}, "the prompt is empty"),
        ({"words": "a"}, r'no "prompt", "turns" or "messages" among the keys \["words"\]'),
        ({"prompt": 5}, '"prompt" must be text, not 5'),
        ({"turns": ["a", 5]}, '"turns" must be a list of texts'),
        ({"turns": "['One', 'Two']"}, '"turns" holds a list that is not JSON'),
        ({"turns": '["One" "Two"]'}, '"turns" holds a list that is not JSON'),
        ({"messages": str(HELLO)}, '"messages" holds a list that is not JSON'),
        ({"messages": "hi"}, '"messages" must be a list'),
        ({"messages": [*HELLO, {"role": "user"}]}, "message 2 must have"),
        ({"prompt": "a", "prediction": 5}, '"prediction" must be text'),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"line 3: {cause}"):
        read(tmp_path, {"prompt": "fine"}, row)
