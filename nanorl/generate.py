"""Talk to a model, or score it on data: python -m nanorl.generate --model runs/NAME --prompt "Hello"."""

import re
import shlex
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tokenizers.decoders import DecodeStream

from nanorl.config import Config
from nanorl.envs.episodes import World, can_reset
from nanorl.envs.graders import is_number
from nanorl.envs.rewards import BUILT_IN, CHECKERS, load_rewards
from nanorl.errors import blame, require
from nanorl.io.files import load_function
from nanorl.io.privacy import is_private
from nanorl.io.terminal import printable, run_main, say
from nanorl.kv_cache import Session
from nanorl.model import Model
from nanorl.rollout import schedule
from nanorl.run import Run
from nanorl.runtime.defaults import reply_room, sampler_for
from nanorl.runtime.evaluate import answer_questions
from nanorl.runtime.flags import check_values, given_flags
from nanorl.runtime.inputs import empty_rows, open_questions, with_chat_flags, with_usable_answers
from nanorl.runtime.report import append, summary
from nanorl.runtime.setup import choose_compute
from nanorl.text.chat import chat_ids
from nanorl.text.dataset import Dataset
from nanorl.text.tokenizer import Tokenizer
from nanorl.train import ALGORITHMS
from nanorl.weights.checkpoints import last_saved
from nanorl.weights.configs import is_classifier
from nanorl.weights.hf import frozen, open_model, read_weights


@dataclass(frozen=True, kw_only=True)
class Flags(Config):
    """With --prompt, one answer. With --data, a score. With neither, a chat, which Ctrl-D ends."""

    model: str = Config.model
    """As in training. A run also gives its --system, --template-args and --special-tokens."""
    prompt: str | None = None
    data: tuple[str, ...] = ()
    """Files of prompts, each of which is answered once. An --env with reset(seed) makes 100 problems without them."""
    reward: tuple[str, ...] = ()
    """What scores those answers, as in training. By default a run's own `number` or `math`, or `number` if the rows'
    answers are numbers. A run's own code is never run unless you name it."""
    temperature: float = 0.0
    """0 is greedy. With --eval-samples, it is that of the samples, and by default training's."""
    decode_rows: int = 64
    """Prompts of --data that are answered at once."""
    max_len: int = 2**31
    """The longest context that a turn may start from. By default, the model's."""
    max_new_tokens: int = 1024
    """The longest reply. The default is 4096 where the chat template thinks."""
    out: str | None = None
    """A new JSONL file for the answers to --data, which nanorl.show prints."""


AS_IN_TRAINING = "system date top_k top_p seed columns chat_template template_args special_tokens".split()
AS_IN_TRAINING += "eval_samples env max_turns reward_workers reward_clip reward_weights model_impl base".split()


def trained_with(model: str) -> dict:
    """The settings of the run that `model` is, or is a part of."""
    return last_saved(re.sub(r"(/(model|best|adapter|checkpoints/step-\d+))+/*$", "", model)).get("settings", {})


def usual_graders(trained: dict, questions: Dataset) -> tuple[str, ...]:
    """The built-in graders that suit the model and the rows. If there are none, it says what to give."""
    rewards = [spec for spec in trained.get("reward", []) if spec not in BUILT_IN.keys() - {"number"}]
    if graders := tuple(spec for spec in rewards if spec in CHECKERS):
        return graders
    own = ["--reward", *rewards] * bool(rewards) + ["--env", trained.get("env")] * bool(trained.get("env"))
    if not own and 2 * sum(is_number(row.get("answer")) for _, row in questions) > len(questions):
        return ("number",)
    cause = f"The model was trained with {shlex.join(own)}" if own else 'The rows\' "answer" is not plainly a number'
    say(f"{cause}. Until you give --reward or --env, its answers are not graded.")
    return ()


def stream_reply(model: Model, tokenizer: Tokenizer, run: Run, messages: list[dict]) -> str:
    """Print the reply as it grows, and return it."""
    generator = torch.Generator().manual_seed(run.cfg.seed + len(messages))
    uniform = torch.rand(1, 1, run.cfg.max_new_tokens, generator=generator)
    prompt, stream, text = chat_ids(tokenizer, messages, generate=True), DecodeStream(skip_special_tokens=False), ""
    require(len(prompt) <= run.cfg.max_len, f"the chat has {len(prompt):,} tokens, over --max-len {run.cfg.max_len:,}")
    for ((sequence,),) in schedule(model, run.compute, run.sampler, Session(), [prompt], uniform):  # at each token
        if (token := int(sequence.ids[-1])) in tokenizer.stops:
            break
        text += (piece := stream.step(tokenizer.backend, token) or "")
        print(printable(piece), end="", flush=True)
    print()
    return text


def main(args: list[str]) -> None:
    given = given_flags(Flags, args, inherited=AS_IN_TRAINING)
    trained = trained_with(given.get("model", Flags.model))
    defaults = {name: trained[name] for name in ("system", "template_args", "special_tokens") if trained.get(name)}
    defaults |= {"temperature": Config.temperature} if given.get("eval_samples") else {}
    check_values(cfg := Flags(**defaults | given, compile="off"))
    env = load_function(cfg.env) if cfg.env else None
    data = cfg.data or (empty_rows(cfg, 100) if env and can_reset(env, {}) else ())
    require(not data or cfg.prompt is None, "--data does not go with --prompt")
    require(data or not (env or cfg.eval_samples or cfg.out), "--env, --eval-samples and --out need --data")
    new = not cfg.out or not Path(cfg.out).exists() and Path(cfg.out).parent.is_dir()
    require(new, f"--out {cfg.out} must be a new file, in a folder that exists")
    source, compute = with_chat_flags(open_model(cfg.model, {}, cfg.model_impl, cfg.base), cfg), choose_compute(cfg)
    require(not is_classifier(source.config), f"{cfg.model} is a reward model, which writes no text")
    with redirect_stdout(sys.stderr):  # standard output is for the answer alone
        model, tokenizer = Model(source.arch, frozen(read_weights(source), compute)), source.tokenizer
        if tokenizer.note:
            say(tokenizer.note)
    lengths: dict = dict(max_len=source.context, max_new_tokens=reply_room(tokenizer))
    cfg = replace(cfg, **lengths | given)
    sampler = sampler_for(cfg, source, tokenizer.size)
    run = Run(cfg=cfg, algo=ALGORITHMS["sft"], arch=model.arch, sampler=sampler, steps=0, compute=compute)
    if data:
        questions = open_questions(data, tokenizer, cfg, env)
        if not env and "reward" not in given:
            run = replace(run, cfg=(cfg := replace(cfg, reward=usual_graders(trained, questions))))
            questions = with_usable_answers(questions, cfg)
        require(env or cfg.reward or not cfg.eval_samples, "--eval-samples needs --reward or --env")
        world = World(tokenizer, load_rewards(cfg, compute, {}, {}, {}), env)
        metrics, records, _ = answer_questions(run, world, model.params, questions, greedy=cfg.eval_samples > 0)
        say(f"{len(questions)} prompts:  {summary(metrics, sorted(metrics))}")
        return append(Path(cfg.out), 0, records, any(map(is_private, cfg.data))) if cfg.out else None
    messages = [] if cfg.system is None else [{"role": "system", "content": cfg.system}]
    with suppress(EOFError), blame("the prompt is not UTF-8", UnicodeError):
        for text in iter(lambda: input("> "), None) if cfg.prompt is None else [cfg.prompt]:
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": stream_reply(model, tokenizer, run, messages)})


if __name__ == "__main__":
    run_main(main)
