"""Talk to a model, or score it on data: python -m nanorl.generate --model runs/NAME --prompt "Hello"."""

import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from tokenizers.decoders import DecodeStream

from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.envs.episodes import can_reset
from nanorl.envs.rewards import load_rewards
from nanorl.errors import require
from nanorl.io.files import load_function
from nanorl.io.terminal import blame, printable, run_main, say
from nanorl.kv_cache import Session
from nanorl.model import Model
from nanorl.rollout import Sampler, schedule
from nanorl.runtime.evaluate import answer_questions
from nanorl.runtime.flags import check_values, given_flags
from nanorl.runtime.inputs import empty_rows, open_questions, with_chat_flags
from nanorl.runtime.report import append, summary
from nanorl.runtime.run import FullRun
from nanorl.runtime.setup import choose_compute
from nanorl.text.chat import chat_ids
from nanorl.text.tokenizer import Tokenizer
from nanorl.weights.checkpoints import last_saved
from nanorl.weights.configs import is_classifier
from nanorl.weights.hf import frozen, open_model, read_weights


@dataclass(frozen=True)
class Flags:
    """With --prompt, one answer. With --data, a score. With neither, a chat, which Ctrl-D ends."""

    model: str = Config.model
    """As in training. A run also gives its --system, --template-args and --special-tokens."""
    prompt: str | None = None
    system: str | None = None
    """A system message. By default, the chat template's own."""
    data: tuple[str, ...] = ()
    """Files of prompts, each of which is answered once."""
    reward: tuple[str, ...] = ("number",)
    """What scores those answers, as in training. With --env, by default nothing else does."""
    max_new_tokens: int = Config.max_new_tokens
    temperature: float = 0.0
    """0 is greedy. With --eval-samples, it is that of the samples, and by default training's."""
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    decode_rows: int = 64
    """Prompts of --data that are answered at once."""
    columns: dict | None = None
    chat_template: str | None = None
    template_args: dict | None = None
    special_tokens: bool = False
    eval_samples: int = 0
    """Answer --data greedily, and also sample this many answers each for pass@k."""
    env: str | None = None
    """Each row of --data opens an episode, as in training. With no --data, its reset(seed) makes 100 problems."""
    max_turns: int = Config.max_turns
    max_len: int = 2**31
    """The longest context that a turn may start from."""
    reward_workers: int | None = None
    reward_clip: float = Config.reward_clip
    model_impl: Literal["auto", "nanorl", "transformers"] = "auto"
    base: str | None = None
    out: str | None = None
    """A new JSONL file for the answers to --data, which nanorl.show prints."""


def trained_with(model: str) -> dict:
    """The chat flags of the run that `model` is, or is a part of."""
    settings = last_saved(re.sub(r"/(model|best|adapter|checkpoints/step-\d+)/*$", "", model)).get("settings", {})
    return {name: settings[name] for name in ("system", "template_args", "special_tokens") if settings.get(name)}


def stream_reply(model: Model, tokenizer: Tokenizer, compute: Compute, flags: Flags, messages: list[dict]) -> str:
    """Print the reply as it grows, and return it."""
    sampler = Sampler(tokenizer.size, tokenizer.stops, flags.temperature, flags.top_k, flags.top_p)
    generator = torch.Generator().manual_seed(flags.seed + len(messages))
    uniform = torch.rand(1, 1, flags.max_new_tokens, generator=generator)
    prompt, stream, text = chat_ids(tokenizer, messages, generate=True), DecodeStream(skip_special_tokens=False), ""
    for ((sequence,),) in schedule(model, compute, sampler, [prompt], uniform, Session({})):  # once for each token
        if (token := int(sequence.ids[-1])) in sampler.stops:
            break
        text += (piece := stream.step(tokenizer.backend, token) or "")
        print(printable(piece), end="", flush=True)
    print()
    return text


def main(args: list[str]) -> None:
    given = given_flags(Flags, args)
    defaults: dict = trained_with(given.get("model", Flags.model)) | ({"reward": ()} if given.get("env") else {})
    defaults |= {"temperature": Config.temperature} if given.get("eval_samples") else {}
    flags = Flags(**defaults | given)
    cfg = Config(**{name: value for name, value in vars(flags).items() if hasattr(Config, name)}, compile="off")
    check_values(cfg)
    env = load_function(cfg.env) if cfg.env else None
    data = cfg.data or (empty_rows(cfg, 100) if env and can_reset(env, {}) else ())
    require(not data or flags.prompt is None, "--data does not go with --prompt")
    require(data or not (env or cfg.eval_samples or cfg.out), "--env, --eval-samples and --out need --data")
    new = not cfg.out or not Path(cfg.out).exists() and Path(cfg.out).parent.is_dir()
    require(new, f"--out {cfg.out} must be a new file, in a folder that exists")
    source, compute = with_chat_flags(open_model(cfg.model, {}, cfg.model_impl, cfg.base), cfg), choose_compute(cfg)
    require(not is_classifier(source.config), f"{flags.model} is a reward model, which writes no text")
    with redirect_stdout(sys.stderr):  # standard output is for the answer alone
        model, tokenizer = Model(source.arch, frozen(read_weights(source), compute)), source.tokenizer
        if tokenizer.note:
            say(tokenizer.note)
    if data:
        rewards, questions = load_rewards(cfg, compute, {}, {}, {}), open_questions(data, tokenizer, cfg, env)
        no_training: dict = dict(algo=None, sampler=None, steps=0)
        run = FullRun(cfg=cfg, arch=model.arch, compute=compute, source=source, rewards=rewards, env=env, **no_training)
        metrics, records = answer_questions(run, model.params, questions, greedy=cfg.eval_samples > 0)
        say(f"{len(questions)} prompts:  {summary(metrics, sorted(metrics))}")
        return append(Path(cfg.out), 0, records) if cfg.out else None
    messages = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    with suppress(EOFError), blame("the prompt is not UTF-8", UnicodeError):
        for text in iter(lambda: input("> "), None) if flags.prompt is None else [flags.prompt]:
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": stream_reply(model, tokenizer, compute, flags, messages)})


if __name__ == "__main__":
    run_main(main)
