"""One side of one workload, in a process of its own: sides.py JOB.json. Each side imports only what it uses."""

import gc
import json
import os
import random
import resource
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch

from nanorl.text.encoders import Reading

CUDA = torch.cuda.is_available()
RATE = 1e-6


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.time()


def noise(completion, row):
    return random.random()


class SixTurns:
    """Each observation has some 60 tokens, in SmolLM2's vocabulary and in the random models'."""

    def __init__(self, row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return [{"role": "user", "content": " ".join(["the"] * 50 + [f"w{len(reply) + 5}"])}], None, self.turns == 6


def nanorl_encoding(job):
    from nanorl.config import Config
    from nanorl.text.dataset import open_dataset
    from nanorl.text.encoders import encode_chat
    from nanorl.weights.hf import open_model

    if "cores" in job.options:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.options["cores"]])
    tokenizer = open_model(job.model).tokenizer
    for step in range(job.steps):
        yield (
            None,
            int(
                open_dataset(job.rows, Reading(encode_chat, tokenizer, Config(cache_dir=f"cache{step}"))).lengths.sum()
            ),
        )


def peer_encoding(job, tokenizer, record):
    """From the file to SFTTrainer's data set, with a model so small that building the trainer costs nothing else."""
    import datasets
    import pyarrow.compute
    import transformers
    import trl

    shape = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=49152)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    config = trl.SFTConfig("peer", use_cpu=True, bf16=False, report_to=[], **job.options)
    for step in range(job.steps):
        data = datasets.load_dataset("json", data_files=job.rows, split="train", cache_dir=f"cache{step}")
        encoded = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer).train_dataset
        record(None, len(pyarrow.compute.list_flatten(encoded.data["input_ids"])))


def nanorl_side(job):
    """Yields (loss, real tokens) after each step."""
    if job.kind == "encode":
        yield from nanorl_encoding(job)
        return
    from nanorl import train
    from nanorl.runtime.flags import configure
    from nanorl.runtime.setup import load_weights, plan

    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    flags = f"--model {job.model} --data data.jsonl --cache-dir cache --batch-size {len(job.rows)} --steps {job.steps}"
    flags += f" --lr {RATE} --balance 0 --algo {job.kind.replace('decode', 'grpo')} {job.flags}"
    if job.kind in ("grpo", "ppo", "decode"):
        flags += f" --beta 0.04 --group-size {job.group} --max-new-tokens {job.new} --reward {__file__}:noise"
    cfg = configure(flags.split(), train.ALGORITHMS)
    run, folder = plan(cfg, train.ALGORITHMS[cfg.algo], None)
    if job.stop_every:
        run = replace(run, sampler=replace(run.sampler, stops=tuple(range(0, run.sampler.vocab, job.stop_every))))
    if job.kind == "decode":
        from nanorl.runtime.setup import tune_malloc
        from nanorl.weights.hf import frozen, read_weights

        params = frozen(read_weights(folder.source), run.compute)
        tune_malloc()
        prompts = [samples[0].ids for samples, _ in run.data]
        for _ in range(job.steps):
            uniform = torch.rand(len(prompts), job.group, job.new)
            groups = run.load_engine(run, params)(prompts, uniform)
            yield None, sum(len(reply.ids) for group in groups for reply in group)
        return
    run, state = load_weights(run, folder)
    flat = torch.zeros(sum(tensor.numel() for tensor in state.params.values()), device=run.compute.layout.device)
    for _ in range(job.steps):
        train.step_(run, state, flat)
        yield state.unlogged["loss"], state.unlogged["tokens"]


def peer_side(job, record):
    import transformers

    if CUDA:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(job.model, padding_side="left")
    if job.kind == "encode":
        return peer_encoding(job, tokenizer, record)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in job.rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    if job.kind == "decode":
        dtype, device = (torch.bfloat16, "cuda") if CUDA else (torch.float32, "cpu")
        model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(device)
        stops = list(range(0, len(tokenizer), job.stop_every)) if job.stop_every else [tokenizer.eos_token_id]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        options = dict(do_sample=True, temperature=0.8, top_k=0, num_return_sequences=job.group, eos_token_id=stops)
        for _ in range(job.steps):
            ids = model.generate(**inputs, max_new_tokens=job.new, **options, **job.options)
            ended = torch.isin(ids[:, inputs["input_ids"].shape[1] :], torch.tensor(stops, device=device)).long()
            record(None, int((ended.cumsum(1) - ended == 0).sum()))
        return

    import trl
    from datasets import Dataset

    class Record(transformers.TrainerCallback):
        seen = 0

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                record(logs["loss"], logs["num_tokens"] - self.seen)
                self.seen = logs["num_tokens"]

    args = dict(
        output_dir="peer", max_steps=job.steps, learning_rate=RATE, logging_steps=1, save_strategy="no", report_to=[]
    )
    args |= dict(bf16=CUDA, use_cpu=not CUDA, gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"})
    args |= dict(per_device_train_batch_size=len(job.rows)) | job.options
    common = dict(model=job.model, processing_class=tokenizer, callbacks=[Record()])
    if job.kind == "sft":
        answers = tokenizer([row["completion"] + tokenizer.eos_token for row in job.rows])["input_ids"]
        rows = [
            dict(input_ids=p + a, labels=[-100] * len(p) + a) for p, a in zip(tokenizer(prompts)["input_ids"], answers)
        ]
        config = trl.SFTConfig(max_length=None, router_aux_loss_coef=0.0, **args)
        trl.SFTTrainer(args=config, train_dataset=Dataset.from_list(rows), **common).train()
    data = Dataset.from_list([row | {"prompt": prompt} for row, prompt in zip(job.rows, prompts)])
    if job.kind == "dpo":
        trl.DPOTrainer(args=trl.DPOConfig(beta=0.15, **args), train_dataset=data, **common).train()
    if job.kind == "grpo":
        micro = min(len(job.rows) * job.group, 32)
        args |= dict(per_device_train_batch_size=micro, gradient_accumulation_steps=len(job.rows) * job.group // micro)
        config = trl.GRPOConfig(
            beta=0.04, temperature=0.8, num_generations=job.group, max_completion_length=job.new, **args
        )

        def reward(completions, **_):
            return [random.random() for _ in completions]

        trl.GRPOTrainer(reward_funcs=reward, args=config, train_dataset=data, **common).train()


def run_side(job, record):
    if job.side == "peer":
        return peer_side(job, record)
    for result in nanorl_side(job):
        record(*result)


def wait_for_turn(job):
    """Import and compile while others do. Then free the GPU, and wait until standard input is closed."""
    if job.side == "peer":
        from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401
    if job.warm_up:
        run_side(SimpleNamespace(**vars(job) | dict(model=job.warm_up, steps=1)), lambda *_: None)
        gc.collect()
        if CUDA:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    Path("ready").touch()
    sys.stdin.read()


def profile(step):
    """Where one step's time goes: on a GPU by kernel, else by operator."""
    activity = torch.profiler.ProfilerActivity.CUDA if CUDA else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as trace:
        step()
        now()
    field = "self_device_time_total" if CUDA else "self_cpu_time_total"
    events = sorted(((getattr(e, field) / 1e3, e.count, e.key) for e in trace.key_averages()), reverse=True)
    total = f"    busy for {sum(ms for ms, _, _ in events):.1f} ms of one step"
    return [total, *(f"    {ms:8.1f} ms {count:6}x {name[:70]}" for ms, count, name in events[:6])]


if __name__ == "__main__":
    job = SimpleNamespace(**dict(wait=False, profile=False) | json.loads(Path(sys.argv[1]).read_text()))
    steps, report = [], []
    if job.wait:
        wait_for_turn(job)
    torch.manual_seed(0)

    def record(loss, tokens):
        steps.append(dict(time=now(), loss=loss, tokens=tokens))

    if job.profile:  # one more step, after the timed ones
        results = nanorl_side(SimpleNamespace(**vars(job) | dict(steps=job.steps + 1)))
        for result in islice(results, job.steps):
            record(*result)
        report = profile(lambda: next(results))
    else:
        run_side(job, record)
    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path("result.json").write_text(json.dumps(dict(steps=steps, peak=peak, profile=report)))
