import pytest
from writers import save_writer, sentences


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    return save_writer(tmp_path_factory.mktemp("writer"), chats=True)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    for seed, name in enumerate(["notes/a.txt", "notes/b.md", "test/c.txt"]):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(" ".join(sentences(120, seed)))
    return root
