"""Reading what a language model is pruned on: plain texts, prompts with or without answers, or chats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from infoprune.errors import InputError, some

from ..console import say
from ..data.config import NAMED_DATA, DataConfig
from ..data.images.listing import entries
from ..data.names import CONLL_SUFFIXES, TABLE_SUFFIXES, likeness, split_mentioned, split_named
from ..data.tables.decoding import MAX_TABLE_BYTES, NESTED, json_records
from ..data.tables.table import Table, read_table
from ..text import read_text

KINDS = {"texts": "plain texts", "prompts": "prompts without answers", "answers": "prompts with answers"}
_PROSE = (".txt", ".md", ".markdown", ".rst", ".text")
_TABLES = tuple(each for each in TABLE_SUFFIXES if each not in (*_PROSE, *CONLL_SUFFIXES))
_TEXTS = ("text", "content", "document", "body")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_ANSWERS = ("answer", "completion", "response", "output", "target")
_CHATS = ("messages", "conversations", "conversation")
_ROLES = {each: each for each in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_CHAT_FORM = 'A chat is a list such as [{"role": "user", "content": "…"}, {"role": "assistant", …}].'


class Turn(NamedTuple):
    role: str
    content: str


class Chat(NamedTuple):
    """Only the assistant's turns count. If it has none, the starting model writes the answer."""

    turns: tuple[Turn, ...]

    @classmethod
    def of(cls, prompt: str, answer: str = "") -> "Chat":
        return cls((Turn("user", prompt), *([Turn("assistant", answer)] if answer else [])))

    @property
    def is_answered(self) -> bool:
        return any(each.role == "assistant" for each in self.turns)


Document = str | Chat


def read_documents(config: DataConfig, role: str = "train") -> dict[str, list[Document]]:
    """By split. Files and folders that are named for a split go there, and all others to `role`."""
    if not config.data or config.data in NAMED_DATA:
        raise InputError("A language model needs --data: a folder of texts, or a table of prompts or chats.")
    splits: dict[str, list[Document]] = {}
    for split, path in _files(Path(config.data), role):
        splits.setdefault(split, []).extend(read_file(path, config.input_column, config.label_column))
    for name in ("val", "test"):
        if given := getattr(config, name):
            paths = (path for _, path in _files(Path(given), name))
            splits[name] = [n for p in paths for n in read_file(p, config.input_column, config.label_column)]
    if not (splits := {name: each for name, each in splits.items() if each}):
        raise InputError(f"{config.data} holds no text.")
    kinds = {kind_of(each) for documents in splits.values() for each in documents}
    if len(kinds) > 1:
        raise InputError(f"The data mixes {' and '.join(sorted(kinds))}. Give it all in one form.")
    return splits


def kind_of(document: Document) -> str:
    return KINDS["texts" if isinstance(document, str) else "answers" if document.is_answered else "prompts"]


def _files(root: Path, role: str) -> list[tuple[str, Path]]:
    def below(folder: Path, split: str, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
        for path in entries(folder, folders=False):
            if (suffix := path.suffix.lower()) in (*_PROSE, *_TABLES):
                # An essay may have "test" in its title.
                yield (split_named if suffix in _PROSE else split_mentioned)(path.stem) or split, path
        for child in (each for each in entries(folder, folders=True) if each.resolve() not in above):
            yield from below(child, split_named(child.name) or split, above | {child.resolve()})

    if not root.exists():
        raise InputError(f"The data {root} does not exist.")
    found = [(role, root)] if root.is_file() else list(below(root, role, frozenset([root.resolve()])))
    if not found:
        raise InputError(f"{root} holds no file that ends in {some((*_PROSE, *_TABLES), 20)}.")
    if sum(path.stat().st_size for _, path in found) > MAX_TABLE_BYTES:
        raise InputError(
            f"{root} is over the limit of {MAX_TABLE_BYTES >> 20} MiB of text. Give a part of it."
        )
    return found


def read_file(path: Path, input_column: str | None, label_column: str | None) -> list[Document]:
    if (suffix := path.suffix.lower()) not in _TABLES:
        if suffix not in _PROSE:
            raise InputError(f"{path} must end in one of {', '.join((*_PROSE, *_TABLES))}.")
        return [text] if (text := read_text(path, MAX_TABLE_BYTES).strip()) else []
    if "json" in suffix and not input_column:
        records = json_records(path, read_text(path, MAX_TABLE_BYTES))
        records = {
            line: {key.lower(): n for key, n in each.items()} for line, each in records.items() if each
        }
        if key := next((key for key in _CHATS for each in records.values() if key in each), None):
            return [_chat(each.get(key), f"{path}, line {line}") for line, each in records.items()]
    titles = [*_TEXTS, *_PROMPTS, *_ANSWERS, *filter(None, (input_column, label_column))]
    return _from_table(read_table(path, titles), input_column, label_column)


def _chat(messages: Any, place: str) -> Chat:
    if not isinstance(messages, list) or not messages or not all(isinstance(n, dict) for n in messages):
        raise InputError(f"{place}: this is no chat. {_CHAT_FORM}")
    turns = []
    for each in messages:
        role, content = each.get("role", each.get("from")), each.get("content", each.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise InputError(f"{place}: a message needs a role and a text. {_CHAT_FORM}")
        if not (known := _ROLES.get(likeness(role).strip("."))):
            raise InputError(f"{place}: the role {role!r} is none of {', '.join(_ROLES)}.")
        turns.append(Turn(known, content.strip()))
    return Chat(tuple(turns))


def _from_table(table: Table, input_column: str | None, label_column: str | None) -> list[Document]:
    def first(titles: tuple[str, ...]) -> list[int]:
        return next((found[:1] for each in titles if (found := table.titled(each))), [])

    top = [] if table.header else [*map(likeness, table.columns[0][:10])]
    for row in (row for row, cell in enumerate(top) if cell in (*_TEXTS, *_PROMPTS)):
        raise table.fault(row, "this looks like the column's title. Delete the rows above it.")
    answers = [table.chosen(label_column, "--label-column")] if label_column else first(_ANSWERS)
    inputs = [
        table.chosen(each.strip(), "--input-column") for each in (input_column or "").split(",") if each
    ]
    if not inputs and table.titled("instruction"):  # With what it is to be applied to.
        inputs = table.titled("instruction") + table.titled("input", "context")
    inputs = inputs or first(_PROMPTS) or first(_TEXTS) or ([0] if len(table.columns) == 1 else [])
    if not inputs or inputs == answers:
        raise table.unclear("it needs a column titled text or prompt. Or name one with --input-column.")
    for column in (each for each in (*inputs, *answers) if NESTED in table.columns[each]):
        raise table.fault(table.columns[column].index(NESTED), "this is no text. Give chats as JSON Lines.")
    texts = [
        "\n\n".join(filter(None, each)) for each in zip(*(table.columns[n] for n in inputs), strict=True)
    ]
    are_prompts = bool(answers or {*inputs} & {*table.titled(*_PROMPTS)})
    if len(table.columns) > 1:
        rest = f"the answers are in column {table.title(answers[0])}" if answers else "there are no answers"
        say(f"{table.path.name}: the {'prompts' if are_prompts else 'texts'} are in column "
            f"{' and '.join(map(table.title, inputs))}; {rest}")  # fmt: skip
    if not answers:
        return [Chat.of(each) if are_prompts else each for each in texts if each]
    pairs = list(zip(texts, table.columns[answers[0]], strict=True))
    for row in (row for row, pair in enumerate(pairs) if any(pair) and not all(pair)):
        raise table.fault(row, f"this {'prompt has no answer' if texts[row] else 'answer has no prompt'}.")
    return [Chat.of(*pair) for pair in pairs if all(pair)]
