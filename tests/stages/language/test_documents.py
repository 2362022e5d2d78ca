"""What a language model's data is read as, and which of its tokens count."""

import json

import pytest
from writers import tokenizer, write_lines

from infoprune.errors import InputError
from infoprune.stages.data.config import DataConfig
from infoprune.stages.language.documents import Chat, Turn, read_documents
from infoprune.stages.language.passages import from_chat, packed, windows

PAIRS = [Chat.of("Is grass green?", "yes"), Chat.of("Name it, please", "a sky")]
TALK = Chat(
    (
        Turn("system", "a"),
        Turn("user", "a"),
        Turn("assistant", "a"),
        Turn("user", "sky"),
        Turn("assistant", "is blue"),
    )
)


def read(path, **settings):
    return read_documents(DataConfig(data=str(path), **settings))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,answer\nIs grass green?,yes\n"Name it, please",a sky\n'),
        ("a.csv", "Our data\n\nID;Response;Question\n1;yes;Is grass green?\n;;\n2;a sky;Name it, please\n"),
        ("a.tsv", "instruction\tinput\toutput\nIs grass green?\t\tyes\nName it, please\t\ta sky\n"),
        ("a.json", json.dumps([{"prompt": p.content, "completion": a.content} for ((p, a),) in PAIRS])),
        (
            "a.jsonl",
            "\n\n".join(json.dumps({"messages": [n._asdict() for n in each.turns]}) for each in PAIRS),
        ),
        (
            "a.jsonl",
            "\n".join(
                json.dumps(
                    {
                        "Conversations": [
                            {"from": " Human.", "value": p.content},
                            {"from": "gpt", "value": a.content},
                        ]
                    }
                )
                for ((p, a),) in PAIRS
            ),
        ),
    ],
)
def test_prompts_with_answers_in_any_form(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name) == {"train": PAIRS}


def test_a_folder_of_texts_is_split_by_names(tmp_path):
    for name in ("a.md", "deep/how to test.TXT", "Test.txt", "valid/b.txt", ".git/c.txt", "d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    assert read(tmp_path) == {
        "train": ["a.md", "deep/how to test.TXT"],
        "test": ["Test.txt"],
        "val": ["valid/b.txt"],
    }


def test_other_columns_are_answers_only_if_named(tmp_path):
    (tmp_path / "a.csv").write_text("text,category\nlost my card,card\nthe fee,fee\n")
    assert read(tmp_path)["train"] == ["lost my card", "the fee"]
    assert read(tmp_path, label_column="category")["train"][1] == Chat.of("the fee", "fee")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"prompt": "a", "answer": "b"}, {"prompt": "c"}], "line 2: this prompt has no answer"),
        ([{"messages": [{"role": "user"}]}], "line 1: a message needs a role and a text"),
        ([{"messages": [{"role": "user", "content": "a"}]}, {"text": "b"}], "line 2: this is no chat"),
        ([{"messages": [n._asdict() for n in TALK.turns[:count]]} for count in (2, 3)], "mixes prompts with"),
        ([{"messages": [{"role": "asistant", "content": "a"}]}], "the role 'asistant' is none of"),
        ([{"left": "a", "right": "b"}], "--input-column"),
        ([{"text": ""}], "holds no text"),
    ],
)
def test_unclear_data_is_refused(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        read(write_lines(tmp_path / "a.jsonl", records))


def test_a_heading_above_a_single_column_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.csv").write_text("Our questions\n\nprompt\nIs grass green\n")
    with pytest.raises(InputError, match="line 3: this looks like the column's title"):
        read(tmp_path)


def test_a_prompt_that_is_a_code_fence_stays(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\nprompt,answer\n```python,code\nsky,blue\n```\n")
    assert read(tmp_path)["train"] == [Chat.of("```python", "code"), Chat.of("sky", "blue")]


def test_only_the_answers_count_and_the_template_is_the_models_own():
    own = tokenizer(chats=True)
    ids, counted = from_chat(TALK, own)
    assert own.decode(ids[counted]) == "a<|end|>is blue<|end|>"
    assert own.decode(ids) + "\n" == own.apply_chat_template(
        [each._asdict() for each in TALK.turns], tokenize=False
    )
    assert own.decode(from_chat(Chat.of("sky"), own).ids).endswith("<|start|>assistant\n")


@pytest.mark.parametrize("pieces", [False, True])
def test_without_a_template_an_answer_follows_on_the_next_line(pieces):
    own = tokenizer(pieces=pieces)
    ids, counted = from_chat(PAIRS[0], own)
    assert ids.tolist() == own("Is grass green?\nyes<|end|>")["input_ids"]
    assert own.decode(ids[counted]) == "yes<|end|>"


def test_each_window_of_plain_text_opens_as_the_tokenizer_would():
    own = tokenizer(pieces=True)
    ids = packed(["the sky is blue " * 9, "snow"], own)
    found = windows(ids, own, 16)
    assert {each.ids[0] for each in found} == {own.bos_token_id}
    assert [n for each in found for n in each.ids[each.counted]] == ids and ids.count(own.eos_token_id) == 2
