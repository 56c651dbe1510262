"""Placeholders replace no file under `sd.simulate(values=False)`, and never leave the machine."""

import http.client
import io
import os
import pickle
import shutil
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import samedevice as sd

TRAINED = b"a week of training"


@pytest.fixture
def best(program):
    (path := Path("best.pt")).write_bytes(TRAINED)
    os.utime(path, (1e9, 1e9))
    return path


def unknown():
    return torch.randn(1024, 1024, device="cuda")


def into_file(write):
    def save(x, path):
        with open(path, "wb") as file:
            write(x, file)

    return save


def by_way_of_memory(x, path):
    torch.save(x, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())


def by_renaming(x, path):
    torch.save(x, "draft")
    os.replace("draft", path)


def holding(x):
    (module := torch.nn.Identity()).weight = torch.nn.Parameter(x)
    return module


def after_removing(x, path):
    path.unlink()
    torch.save(x, path)


SAVES = {
    "path": torch.save,
    "file": into_file(torch.save),
    "legacy": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    "pickle": into_file(pickle.dump),
    "numpy": into_file(lambda x, file: np.save(file, x.cpu().numpy())),
    "tofile": lambda x, path: x.cpu().numpy().tofile(path),
    "safetensors": lambda x, path: save_file({"x": x}, path),
    "memory": by_way_of_memory,
    "copy": lambda x, path: (torch.save(x, "last.pt"), shutil.copyfile("last.pt", path)),
    "script": lambda x, path: torch.jit.script(holding(x)).save(str(path)),
    "rename": by_renaming,
    "remove": after_removing,
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("is_known", [False, True])
def test_only_real_values_replace_a_file(best, save, is_known):
    refusal = nullcontext() if is_known else pytest.raises(RuntimeError, match="placeholders over")
    with sd.simulate(values=False) as gpu:
        with refusal:
            save(torch.ones(3, device="cuda") if is_known else unknown(), best)
        assert (best.read_bytes() == TRAINED) != is_known or os.name == "nt"
    assert (best.read_bytes() == TRAINED) != is_known
    assert [finding.kind for finding in gpu.findings] == ["placeholders-refused"] * (not is_known)


@pytest.mark.parametrize("name", ["scores.csv", "scores.json", "scores.txt"])
def test_placeholders_replace_no_text_either(best, name):
    best.rename(name)
    with sd.simulate(values=False), pytest.raises(RuntimeError, match="placeholders over"):
        np.savetxt(name, unknown()[:2].cpu().numpy())
    assert Path(name).read_bytes() == TRAINED


def test_one_simulations_placeholders_do_not_bind_the_next(best):
    with sd.simulate(values=False):  # as the pytest plugin has one around those of the tests
        with sd.simulate(values=False):
            unknown().cpu().numpy()
        with sd.simulate(values=False):
            best.write_bytes(b"real")
    assert best.read_bytes() == b"real"


def test_a_file_that_was_open_before_the_placeholders_came_is_refused_at_the_end(best):
    with pytest.raises(RuntimeError, match="placeholders over"), sd.simulate(values=False):
        mapped = np.memmap(best, "u1", "r+")
        mapped[:4] = unknown()[0, :4].cpu().numpy()
        del mapped
    assert best.read_bytes() == TRAINED


@pytest.mark.parametrize("is_known", [False, True])
def test_a_checkpoint_that_made_way_for_placeholders_comes_back(best, is_known):
    Path("log.txt").write_text("old")
    Path("old").mkdir()
    best.replace("old/best.pt")
    with sd.simulate(values=False):
        for _ in range(2):
            torch.save(torch.ones(3) if is_known else unknown(), "new.pt")
        shutil.rmtree("old")
        Path("log.txt").write_text("new")
    assert Path("old/best.pt").exists() != is_known
    assert Path("log.txt").read_text() == "new"


@pytest.fixture
def server():
    """Notes every request, and answers none."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(400)

        do_GET = do_PUT = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


def test_placeholders_are_sent_to_no_other_machine():
    def begin(method, host):
        http.client.HTTPConnection(host).putrequest(method, "/")  # which does not connect yet

    with sd.simulate(values=False):
        begin("POST", "example.invalid")
        unknown().sum().item()
        begin("GET", "example.invalid")
        begin("POST", "127.0.0.1")
        with pytest.raises(RuntimeError, match=r"PUT request to example\.invalid is refused"):
            begin("PUT", "example.invalid")
    begin("PUT", "example.invalid")


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason="needs `compat`")


@pytest.mark.slow
@pytest.mark.sample
@needs("huggingface_hub")
@pytest.mark.parametrize("upload", ["hub.upload_folder", "hub.HfApi().upload_folder"])
def test_an_upload_to_the_hub_is_refused(check, program, server, upload):
    source = f"""
        import huggingface_hub as hub
        print(hub.create_repo("me/model", exist_ok=True).repo_id)
        {upload}(repo_id="me/model", folder_path=".")
    """
    result = check("--no-values", program(source), env={"HF_ENDPOINT": server[0]})
    assert (result.status, result.kinds()) == (69, ["placeholders-refused"])
    assert (result.stdout, server[1]) == ("me/model\n", [])


@pytest.mark.slow
@pytest.mark.sample
@needs("wandb", "mlflow")
def test_trackers_run_offline(check, program, server):
    source = f"""
        import mlflow, wandb
        mlflow.set_tracking_uri({server[0]!r})
        mlflow.set_experiment("mine")
        with mlflow.start_run(), wandb.init(mode="online") as run:
            mlflow.log_metric("loss", 0)
            mlflow.log_artifact(__file__)
            run.log({{"loss": 0}})
            assert run.offline
    """
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    result = check("--no-values", program(source), env={"WANDB_BASE_URL": server[0]} | quiet)
    assert (result.status, server[1], os.listdir()) == (0, [], ["program.py"]), result.stderr
