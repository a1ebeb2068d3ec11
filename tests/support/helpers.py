"""What the tests share: ways to start a run, and small models and data."""

import ast
import importlib.util
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl import runtime, train
from nanorl.envs.episodes import connected
from nanorl.io.terminal import run_main
from nanorl.optim import flat_like, views, working_copy_
from nanorl.runtime.flags import check_values
from nanorl.runtime.flags import configure as configure_for
from nanorl.runtime.setup import load_weights, plan
from nanorl.step import batch_numbers, take
from nanorl.text.tokenizer import train_tokenizer, write_tokenizer
from nanorl.weights.checkpoints import checkpoints, step_of

ROOT = Path(__file__).parents[2]
PATHS = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support'}"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARDED = "grpo ppo dr-grpo gspo rloo dapo curriculum moving-reference expert-iteration".split()
REWARDED += ["gdpo", "replay", "self-distillation"]
EVEN = "def even(completion, row):\n    return len(completion) % 2 == 0\n"
VOWELS = "def vowels(completion, row):\n    return sum(map(completion.count, 'aeiouAEIOU')) / 4\n"


def words(*parts):
    """Strings are split as a shell would; other parts are one word each."""
    return [word for part in parts for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]


def fit(*parts):
    """train.py, in this process. Returns the lines of metrics.jsonl."""
    args = words(*parts)
    args = args if "--out" in args else [*args, "--out", "out"]
    train.main(args)
    return metrics(args[args.index("--out") + 1])


def metrics(out="out", name="metrics.jsonl"):
    path = Path(out, name)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def untimed(out):
    return [{key: value for key, value in line.items() if not key.startswith("seconds")} for line in metrics(out)]


def weights(out):
    return load_file(Path(out, "model/model.safetensors"))


def same_weights(a, b):
    a, b = weights(a), weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def configure(*parts):
    check_values(cfg := configure_for(words(*parts), train.ALGORITHMS))
    return cfg


def example(name):
    """Import a file of docs/examples, which adds its algorithm to the table. Use the `algorithms` fixture with it."""
    spec = importlib.util.spec_from_file_location(name, ROOT / f"docs/examples/{name}.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def setup_with_folder(*parts):
    cfg = configure(*parts)
    run, folder = plan(cfg, train.ALGORITHMS[cfg.algo], None)
    return *load_weights(run, folder), folder


def setup(*parts):
    """The Run and the State of step 0."""
    return setup_with_folder(*parts)[:2]


def world_of(run):
    """The tokenizer, the rewards and the environment that the run is connected to."""
    return run.score.args[0]


def with_world(run, **changes):
    return connected(run, replace(world_of(run), **changes))


def step_(run, state):
    """One step. Returns its metrics."""
    train.step_(run, state, flat_like(state.params))
    return state.unlogged


def error_of(main, *parts):
    """The one line with which a command fails."""
    with pytest.raises(SystemExit) as stop, patch.object(sys, "argv", ["command"]):
        run_main(main, *words(*parts))
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def prepare(run, state):
    examples = take(run.data, batch_numbers(len(run.data), run.cfg.batch_size, run.cfg.seed, 0))
    with torch.no_grad():
        return run.algo.prepare(run, state.params, examples, 0)[0]


def gradient(run, state, batches=None):
    """The means and the gradient of the first update."""
    batches = prepare(run, state)[0] if batches is None else batches
    flat, total = flat_like(state.params), train.total_weight(run, batches)
    params = working_copy_(state, run.compute)
    return train.gradient_(run, state, params, batches, total, flat), views(flat, state.params)


def nudge_(params, size=0.02):
    """Move a policy away from its reference."""
    generator = torch.Generator().manual_seed(1)
    for name in sorted(params):
        params[name] += size * torch.randn(params[name].shape, generator=generator).to(params[name].device)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def sums(count=11):
    """Rows of unequal length that serve every algorithm."""
    return [
        dict(text=f"{i} and {i} make {2 * i}" + "!" * i, prompt=f"{i}+{i}" + "?" * (i % 4), completion=answer)
        | dict(chosen=answer, rejected=f"no {i}")
        for i in range(count)
        for answer in [f"{2 * i}" + "." * i]
    ]


def job(algo, model, count=11):
    """Flags for a small run of `algo` on `sums`, whose files are written here."""
    write_rows("sums.jsonl", sums(count))
    Path("reward.py").write_text(VOWELS + EVEN)
    flags = f"--algo {algo} --model {model} --data sums.jsonl --batch-size 4 --lr 1e-3 --max-new-tokens 6"
    if algo in REWARDED:
        flags += " --reward reward.py:vowels --group-size 4"
    if algo in ("gdpo", "self-distillation"):
        flags += " --reward reward.py:even"
    if algo.startswith("distill"):
        flags += f" --teacher {hf_model('teacher', 'llama', hidden_size=48, vocab_size=272)[1]}"
    return flags


def hf_model(folder, family, kind="CausalLM", **options):
    """A small random model that transformers makes and saves, with the byte tokenizer. Returns it and its folder."""
    import transformers

    tokenizer = train_tokenizer()
    shape = dict(vocab_size=tokenizer.size, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    shape |= dict(num_attention_heads=4, num_key_value_heads=2, bos_token_id=None, eos_token_id=2, pad_token_id=0)
    if family == "qwen3_moe":
        shape |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
    shape |= {"mistral": dict(sliding_window=None), "smollm3": dict(no_rope_layer_interval=2)}.get(family, {})
    shard = options.pop("max_shard_size", "1GB")
    config = transformers.AutoConfig.for_model(family, **shape | options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    nudge_({name: tensor.data for name, tensor in model.named_parameters()}, 0.1)  # biases and norms too
    model.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(Path(folder), tokenizer)
    model.config._name_or_path = str(folder)  # TRL looks for the tokenizer there
    return model, Path(folder)


def brief_model(folder="model", template=None):
    """A random model whose turns end after a few tokens."""
    model, folder = hf_model(folder, "llama")
    model.model.embed_tokens.weight.data[:, 0], model.lm_head.weight.data[2, 0] = 4.0, 0.8
    model.save_pretrained(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return model, folder


def start(*parts, ranks=0, launcher="", script=ROOT / "train.py", log="log.txt", **options):
    """train.py as a process of its own; with `ranks`, under torchrun."""
    run = f"-m torch.distributed.run --nproc-per-node {ranks} {launcher or '--standalone'}" if ranks else ""
    with open(log, "w") as file:
        command, env = [sys.executable, *words(run, script, *parts)], os.environ | PATHS
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=env, **options)


def launch(*parts, code=0, timeout=240, **options):
    """Run to the end, and return the output."""
    if code == 0:  # fork the ranks, so that torch is imported once. torchrun reports a failure differently then
        options.setdefault("launcher", "--standalone --run-path --start-method fork")
    process = start(*parts, **options)
    try:
        process.wait(timeout)
    finally:
        process.terminate()
    output = Path(options.get("log", "log.txt")).read_text()
    assert process.returncode == code, output
    return output


def launch_all(runs, ranks=2):
    """Each of `runs` is one run's flags, which may follow the name of its kind. Returns the output."""
    runs = [words(flags) for flags in runs]
    Path("runs.json").write_text(json.dumps(runs))
    return launch("runs.json", ranks=ranks, script=ROOT / "tests/support/many_runs.py", timeout=240 + 20 * len(runs))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


class Killed(BaseException):
    """Stands for a real kill."""


def crash_before(step, flags, monkeypatch):
    real = train.step_

    def killed(run, state, *args):
        if state.step + 1 == step:
            raise Killed
        return real(run, state, *args)

    with monkeypatch.context() as changed, pytest.raises(Killed):
        changed.setattr(train, "step_", killed)
        changed.setattr("nanorl.runtime.endings.rescue", lambda *_: True)
        fit(flags)


def assert_same_log(a, b):
    for ours, theirs in zip(untimed(a), untimed(b), strict=True):
        assert ours == pytest.approx(theirs, rel=2e-3, abs=2e-5), a


def assert_same_run(a, b):
    assert_same_log(a, b)
    assert metrics(a, "samples.jsonl") == metrics(b, "samples.jsonl")
    assert_close(weights(a), weights(b), atol=5e-5, rtol=0)


def saved(out="out"):
    return [step_of(path) for path in checkpoints(Path(out))]


def reward_that(does):
    """Rewrite the job's reward, so that it runs this line first. `steps` is the number of steps logged."""
    Path("reward.py").write_text(
        "import multiprocessing, os, signal, time\nfrom pathlib import Path\n"
        + VOWELS.replace(
            "    return",
            "    steps = sum(log.read_text().count('\\n') for log in Path().glob('out/metrics.jsonl'))\n"
            f"    {does}\n    return",
        )
    )


def code_lines(path):
    """Without blank lines, comments and docstrings."""
    source = path.read_text()
    docstrings = [
        n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)
    ]
    prose = {number for node in docstrings for number in range(node.lineno, node.end_lineno + 1)}
    lines = [line.strip() for number, line in enumerate(source.splitlines(), 1) if number not in prose]
    return len([line for line in lines if line and not line.startswith("#")])


def with_sampler(run, generate):
    """`run`, whose replies come from `generate(real, prompts, uniform)`. `real` is the run's own sampler."""
    return replace(run, load_engine=lambda _, params: partial(generate, run.load_engine(run, params)))


def by_sample(values, batch):
    """A tensor for each sample of the batch."""
    real = batch.targets != -100
    return values[real].split(batch.sample[real].bincount().tolist())


def stop_after(step, monkeypatch, *flags):
    """A run that has saved `step`, and then dies."""
    real = runtime.save

    def save(run, state, folder):
        real(run, state, folder)
        if state.step == step:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(runtime, "save", save)
        fit(*flags, "--save-every 1")


def flip_a_bit(path, at=-9):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
