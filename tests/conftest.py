import gc
import os
import signal

# Before torch loads, and inherited by the processes that tests start: tiny models are fastest on one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"

import pytest
import torch
from helpers import fit

from nanorl import train

gc.set_threshold(100_000)  # as in sitecustomize.py
# A background job ignores SIGINT, and the processes that tests start and interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def scratch(request, tmp_path, monkeypatch):
    """Each test works in a folder of its own and, unless it is marked, on the CPU."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def short_task(monkeypatch):
    """Fewer rows of the built-in task to encode."""
    monkeypatch.setattr("nanorl.text.tasks.TRAINING_ROWS", 400)


@pytest.fixture
def algorithms(monkeypatch):
    """The table of algorithms, for a test to change."""
    monkeypatch.setattr(train, "ALGORITHMS", table := dict(train.ALGORITHMS))
    return table


@pytest.fixture(params=["off", pytest.param("on", marks=pytest.mark.slow)])
def compiling(request, monkeypatch):
    """The flag for each mode. To save time only the loss and its gradient are compiled, and without inductor."""
    real, compiled = torch.compile, []

    def compile(function, options, **others):
        if function.__name__ != "value_and_grad":
            return function
        compiled.append(function)
        return real(function, backend=os.environ.get("NANORL_TEST_BACKEND", "aot_eager"), **others)

    monkeypatch.setattr(torch, "compile", compile)
    torch._dynamo.reset()
    yield f"--compile {request.param}"
    assert bool(compiled) == (request.param == "on")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """The default token cache is under the home folder. The Hub's cache stays where it is."""
    from huggingface_hub.constants import HF_HOME

    os.environ |= {"HF_HOME": HF_HOME, "HOME": str(tmp_path_factory.mktemp("home"))}


@pytest.fixture(scope="session")
def fresh(tmp_path_factory, home):
    """The folder of an untrained tiny model."""
    out = tmp_path_factory.mktemp("fresh")
    fit("--model tiny --steps 0 --algo sft --reward --out", out)
    return out / "model"
