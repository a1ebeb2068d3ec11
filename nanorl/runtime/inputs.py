"""A run's models and data: opened as the flags say, and checked against each other."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nanorl.bridge.module import bridge_of
from nanorl.config import Config
from nanorl.envs.episodes import can_reset, tools_on_offer
from nanorl.envs.graders import unusable
from nanorl.envs.rewards import CHECKERS
from nanorl.errors import UserError, blame, require
from nanorl.io.files import digest
from nanorl.io.terminal import EXPECTED, say
from nanorl.run import Algorithm
from nanorl.text.dataset import Dataset, open_dataset, read_example, repeated, split_off, without
from nanorl.text.encoders import Reading, encode_prompt, is_prompt
from nanorl.text.formats import read_rows
from nanorl.text.messages import has_prompt
from nanorl.text.rows import FILLED, keys_of, with_columns
from nanorl.text.tasks import HELD_OUT_ROWS, rows_file, task_files
from nanorl.text.template import THINK
from nanorl.text.tokenizer import Tokenizer, decode, qwen2_would_differ, with_template
from nanorl.weights.checkpoints import is_checkpoint
from nanorl.weights.configs import classifier_name, is_classifier
from nanorl.weights.hf import ModelSpec, Origins, end_ids, on_hub, open_model, starting_model


def with_chat_flags(source: ModelSpec, cfg: Config) -> ModelSpec:
    """`source`, whose tokenizer follows --chat-template, --template-args, --special-tokens and --date."""
    tokenizer = replace(source.tokenizer, args=cfg.template_args or {}, parse_special=cfg.special_tokens)
    tokenizer = replace(tokenizer, date=cfg.date or tokenizer.date)
    if cfg.chat_template:
        with blame(cfg.chat_template, UnicodeError):
            tokenizer = with_template(tokenizer, Path(cfg.chat_template).read_text("utf-8-sig"))
            require("messages" in tokenizer.template, "a chat template must read `messages`")
    return replace(source, tokenizer=tokenizer)


def open_models(cfg: Config, algo: Algorithm, origins: Origins) -> tuple[ModelSpec, ModelSpec | None]:
    """The policy and the teacher, without their weights."""
    source = with_chat_flags(starting_model(vars(cfg), origins), cfg)
    if cfg.lora_rank and untrained_markers(source) and (end := end_ids(source.text_config)[0]) < source.tokenizer.size:
        source = replace(source, tokenizer=replace(source.tokenizer, trailer=end))  # peft stops a reply only there
    teacher = open_model(cfg.teacher, origins, cfg.model_impl) if cfg.teacher else None
    require(algo.classifier or not is_classifier(source.config), f"{cfg.model} is not a language model")
    if teacher:
        require(not is_classifier(teacher.config), f"{cfg.teacher} is not a language model")
        ours, theirs = (model.tokenizer.backend.get_vocab().items() for model in (source, teacher))
        require(ours <= theirs, f"--teacher {cfg.teacher} has other tokens, and lacks {sorted(ours - theirs)[:2]}")
    if source.origin and (on_hub(source.origin) or is_checkpoint(Path(source.origin))):
        say(f"The weights are those of {source.origin}.")
    if source.tokenizer.note:
        say(source.tokenizer.note)
    if source.config["model_type"] == "qwen2" and qwen2_would_differ(source.tokenizer):
        say("warning: transformers 5 splits text by Qwen's rules for any qwen2 model, so its AutoTokenizer gives")
        say("  other ids than this tokenizer does. Open the export's tokenizer with PreTrainedTokenizerFast.")
    if source.arch.experts_per_token == 1 and source.arch.renormalise:
        say("warning: with one expert a token, norm_topk_prob cuts the router off from the language loss.")
    if algo.classifier and (bridge := bridge_of(source)) and not classifier_name(bridge):
        say("warning: transformers has no such classifier for this family, so only nanorl will open the reward model.")
    return source, teacher


def open_data(cfg: Config, algo: Algorithm, tokenizer: Tokenizer, env: Callable | None, saved: dict) -> tuple:
    """The training data, the held-out data and questions (each may be None), and the `leaked_examples`."""
    files, held_files, questions = cfg.data, cfg.eval_data, None
    if not files and env and can_reset(env, {}):
        require(algo.samples or algo.rewards, f"--algo {cfg.algo} needs --data, since --env only makes prompts")
        require(cfg.steps is not None, "--env makes its own problems, so there is no epoch; give --steps")
        files, held_files = empty_rows(cfg, cfg.batch_size), held_files or empty_rows(cfg, HELD_OUT_ROWS)
    elif not files:
        train, held = task_files(cfg.cache_dir)
        files, held_files = (train,), held_files or (held,)
    paths = files if algo.rewards else (*files, *held_files)  # GRPO and PPO have no held-out loss
    opened = open_rows(paths, algo.encode, tokenizer, cfg, env, algo.samples or algo.rewards).files
    data, held_out = Dataset(opened[: len(files)]), Dataset(opened[len(files) :]) or None
    unread = all(file.info.get("without_columns") for file in data.files)
    require(not unread, "no --data has any of the keys that --columns names")
    data = with_usable_answers(data, cfg)
    scored = (cfg.reward or env) and not algo.classifier
    # A --max-len that truncates may be pretraining's, and shorter than a prompt.
    roomy = replace(cfg, max_len=max(cfg.max_len, 1024)) if cfg.truncates else cfg
    if held_files and scored:
        questions = open_questions(held_files, tokenizer, roomy, env)
    if cfg.eval_share and not held_files:
        data, last = split_off(data, cfg.eval_share)
        require(can_train_on(data, cfg), "--eval-share leaves a source no rows for its share of --data-weights")
        held_out, questions = (None, last) if algo.rewards else (last, None)
        say(f"The last {len(last):,} examples are held out.")
        if held_out and scored and (cfg.reward or not tools_on_offer(env)):
            questions = questions_from(held_out, tokenizer, roomy, env)
    require(questions or not cfg.eval_samples, "--eval-samples needs held-out prompts, and --reward or --env")
    require(questions or held_out or not cfg.keep_best, "--keep-best needs --eval-data or --eval-share")
    leaked = leaked_examples(cfg, data, held_out or questions, saved)
    return without(data, leaked), held_out, questions, leaked


def leaked_examples(cfg: Config, data: Dataset, held: Dataset | None, saved: dict) -> list[int]:
    """The numbers of the examples to leave out of training, since they are held out. A resumed run keeps its own."""
    found = repeated(data, held) if held else []
    if held and not all(file.info.get("keys") for file in data.files + held.files):
        say("warning: the pinned cache is too old to show which rows are also held out. A new --cache-tag would.")
    leaked = saved["leaked"] if saved else found if can_train_on(without(data, found), cfg) else []
    if leaked:
        say(f"{len(leaked):,} of the {len(data):,} examples are left out of training, since they are also held out.")
    if trained := set(found) - set(leaked):
        say(f"warning: {len(trained):,} of the training examples are also held out, which flatters the result.")
    return leaked


def can_train_on(data: Dataset, cfg: Config) -> bool:
    """Whether there are examples, and under --data-weights some in each source that has a share."""
    return len(data) > 0 and all(size or not weight for size, weight in zip(data.sizes, cfg.data_weights))


def empty_rows(cfg: Config, count: int) -> tuple[str]:
    """The data of an environment that needs none."""
    return (str(rows_file("data", [{}] * count, cfg.cache_dir)),)


def open_rows(paths: Sequence, encode: Callable, tokenizer: Tokenizer, cfg: Config, env: Any, prompts: bool) -> Dataset:
    """The rows with the environment's tools. If they are `prompts`, a row may leave its prompt to `reset`."""
    data = open_dataset(paths, Reading(encode, tokenizer, cfg, tools_on_offer(env), resets=bool(env and prompts)))
    for file in data.files if env and prompts else []:
        for number in np.flatnonzero(file.index[:, -1] == 1)[:1]:
            if not has_prompt(row := read_example(file, number)[1]) and not can_reset(env, row):
                cause = f'--env has no reset(seed) to give this row a "prompt", and the row has {keys_of(row)}'
                raise UserError(f"{line_of(file.path, row, cfg)}: {cause}")
    return data


def open_questions(paths: Sequence[str], tokenizer: Tokenizer, cfg: Config, env: Callable | None) -> Dataset:
    questions = open_rows(paths, encode_prompt, tokenizer, replace(cfg, tokenize_fn=None), env, prompts=True)
    return with_usable_answers(questions, cfg)


def questions_from(held_out: Dataset, tokenizer: Tokenizer, cfg: Config, env: Callable | None) -> Dataset:
    """The prompts of the rows that --eval-share holds out."""
    files = []
    for file in (file for file in held_out.files if len(file.index)):
        rows = [row for _, row in Dataset([file])]
        require(all(rows), f"{file.path}: the pinned cache lacks the rows that rewards need; choose a new --cache-tag")
        path, plain = rows_file("data", rows, cfg.cache_dir), replace(cfg, columns=None, tokenize_fn=None)
        files += open_rows([str(path)], encode_prompt, tokenizer, plain, env, prompts=True).files
        files[-1] = replace(files[-1], path=file.path)
    return with_usable_answers(Dataset(files), cfg)


def with_usable_answers(data: Dataset, cfg: Config, most: float = 0.1) -> Dataset:
    """Leave out the prompts whose answers a checker cannot use. A file with more than the share `most` is refused."""
    files = list(data.files)
    for (n, _), checker in product(enumerate(files), (name for name in CHECKERS if name in cfg.reward)):
        file, examples = files[n], Dataset([files[n]])
        if is_prompt(examples[0][0]) and (faults := dict(sorted(unusable(checker, (row for _, row in examples))))):
            named = [f"{line_of(file.path, examples[i][1], cfg)}: {faults[i]}" for i in list(faults)[:5]]
            count = f"Rows that --reward {checker} cannot use: {len(faults):,} of {len(examples):,}"
            require(len(faults) <= most * len(examples), f"{named[0]}. {count}")
            say("\n  ".join([f"warning: {count}. They are left out.", *named]))
            identity = digest([file.info["identity"], list(faults)])  # a resumed run must leave out the same rows
            index = np.delete(file.index, list(faults), axis=0)
            files[n] = replace(file, index=index, info=file.info | {"identity": identity})
    return Dataset(files)


def line_of(path: str, row: dict, cfg: Config) -> str:
    """Where a row of the cache came from. A pinned cache may have outlived its file."""
    with suppress(*EXPECTED):
        for where, raw, _ in read_rows(path):
            if json.dumps(with_columns(raw, cfg.columns if FILLED in row else None, cfg.system)) == json.dumps(row):
                return where
    return path


def input_digests(cfg: Config, data: Dataset, held: Dataset | None, functions: dict) -> dict[str, str]:
    """A digest of each file that the flags name, and of the source of each function that a program passed."""
    digests = {}
    for flag, paths, dataset in [("--data", cfg.data, data), ("--eval-data", cfg.eval_data, held)]:
        for path, encoded in zip(paths, dataset.files if dataset else []):
            digests[f"{flag} {path}"] = encoded.info.get("contents") or encoded.info["identity"]
    named = {"--env": cfg.env, "--tokenize-fn": cfg.tokenize_fn, "--chat-template": cfg.chat_template}
    for flag, spec in [*product(["--reward"], cfg.reward), *named.items()]:
        if spec in functions:
            with suppress(OSError, TypeError):  # not every callable has a source
                digests[f"{flag} {spec}"] = digest(inspect.getsource(functions[spec]))
        elif spec and (file := Path(spec.rpartition(":")[0] or spec)).is_file():
            digests[f"{flag} {spec}"] = digest(file)
    return digests


def has_chats(algo: Algorithm, data: Dataset, tokenizer: Tokenizer) -> bool:
    return algo.samples or tokenizer.stops[0] in data[0][0][0].ids


def untrained_markers(source: ModelSpec) -> tuple[int, ...]:
    """The chat template's tokens, if this is a base model: one whose own end tokens lack the end of a turn."""
    tokenizer, own = source.tokenizer, end_ids(source.text_config)
    if not own or tokenizer.stops[0] in (*own, tokenizer.eos):
        return ()
    added = tokenizer.backend.get_added_tokens_decoder()
    return tuple(sorted(id for id, token in added.items() if token.content in tokenizer.template + "".join(THINK)))


def added_tokens(tokenizer: Tokenizer, data: Dataset, embedding: Tensor) -> list[int]:
    """The tokens of the data that a user has added to the model.

    Its makers add some too, but use them in its chat template. Of those, only one that has not been trained counts:
    `resize_token_embeddings` starts it at the mean of the others.
    """
    first, found = tokenizer.backend.get_vocab_size(with_added_tokens=False), set[int]()
    for file in data.files:
        for ids in np.array_split(file.tokens[:, 0], len(file.tokens) // 2**24 + 1):
            found.update(np.unique(ids[ids >= first]).tolist())
    usual = "".join([tokenizer.template, *tokenizer.named.values(), *THINK])
    mean, spread = embedding[:first].mean(0), embedding[:first].std(0).norm()
    untrained = [id for id in found if (embedding[id] - mean).norm() < 0.05 * spread]
    return [id for id in found if decode(tokenizer, [id]).strip() not in usual or id in untrained]
