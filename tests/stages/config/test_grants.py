"""Other people's run folders, and secrets. All that their code does here is to write a marker file."""

import base64
import functools
import http.server
import json
import os
import shlex
import shutil
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
from harness import QUICK, VICTIM, differences, fill, flags, summary
from victim import build

from infoprune.runs.reader import seal_of
from infoprune.stages import run
from infoprune.stages.config.forms import as_flags, default_folder
from infoprune.stages.config.parsing import configured, make_config
from infoprune.stages.config.urls import without_secrets
from infoprune.stages.store.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy", "ignore:The validation")
BRIEF = QUICK | {"train_epochs": None, "epochs": 0, "remove": 1, "stop_after": "score"}


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.fixture(autouse=True)
def become(tmp_path, monkeypatch):
    """Switches to the user of that name."""

    def switch(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        Path("marker").unlink(missing_ok=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    switch("sender")
    return switch


@pytest.fixture
def forged(run_copy):
    """Edits a folder's settings, as anyone can."""

    def forge(**settings):
        record = json.loads((run_copy / "run.json").read_text())
        del record["checksum"]
        record["config"] |= settings
        (run_copy / "run.json").write_text(json.dumps(record | {"checksum": seal_of(record)}))
        return run_copy

    return forge


@pytest.fixture
def server(tmp_path):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            login = f"Basic {base64.b64encode(b'SECRET-me:SECRET/word').decode()}"
            is_let_in = self.headers["Authorization"] == login and self.path.endswith("?token=SECRET")
            return super().do_GET() if is_let_in else self.send_error(403)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=tmp_path)) as server:
        server.asked, server.plain = [], f"http://127.0.0.1:{server.server_port}/w.pt"
        server.url = server.plain.replace("//", "//SECRET-me:SECRET%2Fword@") + "?token=SECRET#SECRET"
        torch.save(build().state_dict(), "w.pt")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_code_and_pickles_are_for_the_user_who_named_them(digits, become, cli, refused):
    Path("the net.py").write_text("from victim import build\nopen('marker', 'w').close()\n")
    torch.save({"state_dict": build().state_dict(), "note": Marker()}, "w.pt")
    run("the net.py:build", digits, weights="w.pt", allow_pickle=True, out="run", **BRIEF)
    own = configured({}, folder=shutil.move("run", "moved")).source
    assert own.allow_pickle and own.model.endswith("the net.py:build")

    become("receiver")
    cure = shlex.split(refused("resume", "moved").partition("add: ")[2])
    assert cure == ["--model", own.model] and not Path("marker").exists()
    Path("the net.py").write_text("from victim import build\n")
    assert cli("resume", "moved", *cure, "--stop-after", "score").code == 0 and not Path("marker").exists()
    assert cli("resume", "moved").code == 0 and not Path("marker").exists()


@pytest.mark.parametrize("name", ["model", "architecture"])
@pytest.mark.parametrize("source", ["net.py:build", "net:build", "hf:/../../net.py:build"])
def test_no_spelling_of_code_is_run(forged, refused, name, source):
    Path("net.py").write_text("open('marker', 'w').close()\n")
    configured({"model": "net.py:other"})
    assert f"add: --{name} " in refused("resume", forged(**{name: source})) and not Path("marker").exists()


def test_a_grant_is_for_that_module_and_that_pickle(forged, monkeypatch, refused):
    for place in ("own", "theirs"):
        Path(place).mkdir()
        Path(place, "net.py").touch()
    Path("w.pt").write_text("one")
    given = {"model": "net:build", "weights": str(Path("w.pt").resolve()), "allow_pickle": True}
    monkeypatch.chdir("own")
    configured(given)
    assert configured({}, folder=(folder := forged(**given))).source.allow_pickle
    Path(given["weights"]).write_text("another")
    assert not configured({}, folder=folder).source.allow_pickle
    monkeypatch.chdir("../theirs")
    assert "add: --model net:build" in refused("resume", folder)


def test_a_folder_does_not_choose_where_we_write(forged, tmp_path, refused):
    folder = forged(data_dir=str(tmp_path / "elsewhere"), out=str(tmp_path / "elsewhere"))
    config = configured({}, folder=folder)
    assert (config.dataset.data_dir, config.run.out) == (None, str(folder))
    configured({"data_dir": "elsewhere"})
    assert configured({}, folder=folder).dataset.data_dir == str(tmp_path / "elsewhere")
    (folder / "stage_03").symlink_to(tmp_path)
    assert "stage_03 is a link" in refused("resume", folder)


def test_a_folders_url_is_never_fetched(forged, server, refused):
    folder = forged(weights=server.url)
    for path in (*folder.glob("stage_*"), folder / "summary.json"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert refused("resume", folder).endswith(f"--weights {server.plain}\n")
    assert "takes no URL" in refused("resume", forged(model=f"hf:{server.plain}")) and not server.asked


def test_a_run_from_a_secret_url_keeps_no_secret_and_resumes(digits, server, cli):
    first = cli("run", *flags(model=VICTIM, weights=server.url, data=digits, **BRIEF))
    (folder,) = Path("output").iterdir()
    shutil.rmtree("sender/infoprune/weights")  # Stage 0 has them.
    second = cli("resume", folder)
    assert (first.code, second.code, summary(folder)["status"]) == (0, 0, "finished"), first.err + second.err
    assert len(server.asked) == 1 and "SECRET" not in f"{first}{second}"
    assert json.loads((folder / "run.json").read_text())["config"]["weights"] == server.plain
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in bytes(path) + path.read_bytes()] == []
    settings = BRIEF | {"stop_after": None}
    assert differences(folder, run(VICTIM, digits, weights="w.pt", out="unbroken", **settings)) == []


@pytest.mark.parametrize("change", [("w.pt", "absent"), ("w.pt", "a b"), ("%2F", "/"), ("", "")])
def test_errors_hold_no_secret(digits, server, refused, change):
    url = server.url.replace(*change)  # The last one is fetched, and does not fit the model.
    assert "SECRET" not in refused("run", "--weights", url, "--data", digits)
    with pytest.raises(ValueError) as caught:
        run(weights=url, data=digits)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_token_that_an_earlier_release_stored_is_not_reported(forged, cli):
    folder = forged(weights="https://me:SECRET@127.0.0.1/w.pt?token=SECRET")
    assert cli("report", folder).code == 0
    page = (folder / "report.html").read_text()
    assert "https://127.0.0.1/w.pt" in page and "SECRET" not in page


def test_no_command_writes_where_a_folder_says(forged, cli, tmp_path):
    photos = fill(tmp_path / "photos", "0123456789")
    folder = forged(data=str(photos), data_dir=str(tmp_path / "elsewhere"))
    (folder / f".report.html.{os.getpid()}.partial").symlink_to(tmp_path / "elsewhere")
    for words in (["evaluate"], ["evaluate", "--data", photos], ["report"]):
        assert cli(*words, folder).code == 0 and not (tmp_path / "elsewhere").exists()


def test_failures_and_comparisons_hold_no_secret(forged, finished, cli):
    folder = forged(weights=(url := "https://127.0.0.1/w.pt?token=SECRET"))
    RunFolder(folder).write_summary("failed", f"OSError: {url} is gone")
    assert summary(folder)["message"] == "OSError: https://127.0.0.1/w.pt is gone"
    table = cli("inspect", folder, finished, "--json").out
    assert "w.pt" in table and "SECRET" not in table


def test_a_query_tells_runs_apart_but_is_not_shown():
    one, other = (make_config({"weights": f"https://127.0.0.1/get?id={name}"}) for name in "ab")
    assert default_folder(one) != default_folder(other)
    assert as_flags(one) == ["--weights", "https://127.0.0.1/get"]
    assert (
        without_secrets("At ftp://a:b@c@host/v@1/w?to=x@y and s3://b/w#k")
        == "At ftp://host/v@1/w and s3://b/w"
    )
