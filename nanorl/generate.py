"""Talk to a model, or score it on data: python -m nanorl.generate --model runs/NAME --prompt "Hello"."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass

import torch
from tokenizers.decoders import DecodeStream

from nanorl.chat import chat_ids
from nanorl.compute import Compute, choose_compute, frozen
from nanorl.config import Config, Mapping, add_up, check, parse_flags
from nanorl.errors import blame, one_line_errors, require
from nanorl.evaluate import score_answers
from nanorl.families import is_classifier
from nanorl.files import load_function
from nanorl.hf import open_source, read_weights
from nanorl.inputs import open_questions, with_chat_flags
from nanorl.model import Model
from nanorl.origins import last_saved
from nanorl.report import say, summary
from nanorl.rewards import load_rewards
from nanorl.rollout import Sampler, generate_tokens
from nanorl.terminal import printable
from nanorl.tokenizer import Tokenizer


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
    columns: Mapping | None = None
    chat_template: str | None = None
    template_args: Mapping | None = None
    special_tokens: bool = False
    eval_samples: int = 0
    """Answer --data greedily, and also sample this many answers each for pass@k."""
    env: str | None = None
    """Each prompt of --data opens an episode, as in training."""
    max_turns: int = Config.max_turns
    max_len: int = 2**31
    """The longest context that a turn may start from."""
    reward_workers: int | None = None
    reward_clip: float = Config.reward_clip


def trained_with(model: str) -> dict:
    """The chat flags of the run that `model` is, or is a part of."""
    settings = last_saved(re.sub(r"/(model|best|adapter|checkpoints/step-\d+)/*$", "", model)).get("settings", {})
    return {name: settings[name] for name in ("system", "template_args", "special_tokens") if settings.get(name)}


def stream_reply(model: Model, tokenizer: Tokenizer, compute: Compute, flags: Flags, messages: list[dict]) -> str:
    """Print the reply as it grows, and return it."""
    sampler = Sampler(tokenizer.size, tokenizer.stops, flags.temperature, flags.top_k, flags.top_p)
    uniform = torch.rand(
        1, 1, flags.max_new_tokens, generator=torch.Generator().manual_seed(flags.seed + len(messages))
    )
    stream, text = DecodeStream(skip_special_tokens=False), ""
    for ids, _ in generate_tokens(model, compute, sampler, [chat_ids(tokenizer, messages, generate=True)], uniform):
        if (token := int(ids[0, -1])) in sampler.stops:
            break
        text += (piece := stream.step(tokenizer.backend, token) or "")
        print(printable(piece), end="", flush=True)
    print()
    return text


def main(args: list[str]) -> None:
    args = add_up(args, vars(Flags()))
    first = parse_flags(Flags, args)
    defaults: dict = trained_with(first.model) | ({"reward": ()} if first.env else {})
    defaults |= {"temperature": Config.temperature} if first.eval_samples else {}
    flags = parse_flags(Flags, args, default=Flags(**defaults))
    check(cfg := Config(**{name: value for name, value in vars(flags).items() if hasattr(Config, name)}, compile="off"))
    require(not flags.data or flags.prompt is None, "--data does not go with --prompt")
    require(flags.data or not (flags.env or flags.eval_samples), "--env and --eval-samples need --data")
    source, compute = with_chat_flags(open_source(flags.model), cfg), choose_compute(cfg)
    require(not is_classifier(source.config), f"{flags.model} is a reward model, which writes no text")
    model, tokenizer = Model(source.arch, frozen(read_weights(source), compute)), source.tokenizer
    if tokenizer.note:
        print(tokenizer.note, file=sys.stderr)
    if flags.data:
        rewards, env = load_rewards(cfg.reward, compute, cfg=cfg), load_function(cfg.env) if cfg.env else None
        questions = open_questions(cfg.data, tokenizer, cfg, env)
        metrics = score_answers(model, tokenizer, compute, questions, rewards, cfg, env, greedy=cfg.eval_samples > 0)
        return say(f"{len(questions.lengths)} prompts:  {summary(metrics, sorted(metrics))}")
    messages = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    with suppress(EOFError), blame("the prompt is not UTF-8", UnicodeError):
        for text in iter(lambda: input("> "), None) if flags.prompt is None else [flags.prompt]:
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": stream_reply(model, tokenizer, compute, flags, messages)})


if __name__ == "__main__":
    with one_line_errors():
        main(sys.argv[1:])
