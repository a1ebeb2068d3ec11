"""Rollouts from an SGLang or vLLM server, and the check that it really samples from the trainer's weights."""

import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import httpx2 as httpx
import torch
from torch import Tensor

from nanorl.config import Config
from nanorl.distributed import all_sum
from nanorl.envs.episodes import World, timed
from nanorl.errors import UserError, require
from nanorl.io.processes import Fetch, with_fetch
from nanorl.io.terminal import hidden_url, say, waiting_for
from nanorl.model import Params
from nanorl.optim import split_critic
from nanorl.packing import Batch, Updates, distinct, in_step, per_token
from nanorl.rollout import Generate, Prompts, Reply, Sampler, room_after, trim
from nanorl.rounding import rounded
from nanorl.run import Run, infer, policy, policy_logprobs
from nanorl.weights.adapters import merge
from nanorl.weights.hf import ModelSpec, write_model

KEY_VARIABLES = {"sglang": "SGLANG_ADMIN_API_KEY", "vllm": "VLLM_API_KEY"}
TRIES = 3
MOST_PROMPTS = 1024  # in one request. vLLM refuses more
certificates = cache(partial(httpx.create_ssl_context, trust_env=False))  # else each request loads them again


def request(cfg: Config, path: str, body: dict | None = None, timeout: float | None = None) -> httpx.Response:
    """One GET, or with a body one POST. Only a connection that fails or drops is tried again."""
    address, mark, query = f"{cfg.rollout_url}".partition("?")
    key, url = api_key(cfg), address.rstrip("/") + path + mark + query
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    options: dict = dict(json=body, headers=headers, timeout=timeout or cfg.rollout_timeout, trust_env=False)
    for attempt in range(TRIES):
        time.sleep(attempt / 2)
        try:
            with waiting_for(f"the answer of {hidden_url(url)}"):
                return httpx.request("GET" if body is None else "POST", url, verify=certificates(), **options)
        except httpx.TimeoutException:
            raise UserError(f"{hidden_url(url)} timed out; see --rollout-timeout") from None
        except httpx.HTTPError as error:
            failure = type(error).__name__
    raise UserError(f"{hidden_url(url)}: the connection failed {TRIES} times ({failure})")


def api_key(cfg: Config) -> str:
    return os.environ.get(KEY_VARIABLES[cfg.rollout], "").strip()


@contextmanager
def post(cfg: Config, path: str, body: dict) -> Iterator[Any]:
    """Gives the JSON answer. A refusal, or anything that the caller finds wrong, is reported with status and body."""
    response = request(cfg, path, body)
    try:
        hint = f"; is {KEY_VARIABLES[cfg.rollout]} the server's key?" if response.status_code in (401, 403) else ""
        require(response.is_success, "the server refused" + hint)
        yield response.json() if response.content else None
    except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error) if isinstance(error, UserError) else f"a malformed reply ({type(error).__name__}: {error})"
        message = f"{hidden_url(str(response.url))}: {cause}. Status {response.status_code}, body: {response.text}"
        raise UserError((message.replace(api_key(cfg), "***") if api_key(cfg) else message)[:2000]) from None


def wait_for_server(cfg: Config) -> None:
    shown = hidden_url(f"{cfg.rollout_url}")
    try:
        scheme = httpx.URL(f"{cfg.rollout_url}").scheme
    except httpx.InvalidURL:  # whose message may quote the password
        raise UserError(f"--rollout-url: {shown} is not a valid URL") from None
    require(scheme in ("http", "https"), "--rollout-url: it must start with http:// or https://")
    say(f"Waiting for the server at {shown} ...")
    deadline = time.monotonic() + cfg.rollout_timeout
    while True:
        try:
            if (status := request(cfg, "/health", timeout=min(30, cfg.rollout_timeout)).status_code) == 200:
                return
            problem = f"/health answers {status}"
        except UserError as error:
            problem = str(error)
        require(time.monotonic() < deadline, f"the server was not ready in {cfg.rollout_timeout:g} s: {problem}")
        time.sleep(0.5)


def push_weights(run: Run, source: ModelSpec, weights: Params, fetch: Fetch) -> None:
    """Write a whole model and have the server load it. The last one stays until then: SGLang rolls back to it.

    In 16 bits, a merged adapter is right only on average.
    """
    cfg, folder = run.cfg, Path(f"{run.cfg.out}", "pushed", uuid.uuid4().hex).resolve()
    folder.mkdir(parents=True)
    write_model(folder, source, weights, lambda layer: merge(rounded(fetch(layer), run.compute.dtype), run.token_ids))
    calls: dict[str, dict] = {"/update_weights_from_disk": {"model_path": str(folder), "weight_version": folder.name}}
    if cfg.rollout == "vllm":  # only while it is paused may it borrow its KV cache's memory for the reload
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        calls = {"/pause": {}, "/collective_rpc": reload, "/reset_prefix_cache": {}, "/resume": {}}
    for path, body in calls.items():
        with post(cfg, path, body) as answer:
            require((answer or {}).get("success", cfg.rollout == "vllm"), "the server did not take the new weights")
    for old in set(folder.parent.glob("[0-9a-f]" * len(folder.name))) - {folder}:
        shutil.rmtree(old)


def request_replies(cfg: Config, sampler: Sampler, prompts: list[list[int]], group: int, limit: int) -> list[Reply]:
    """Every sampling field is sent, since one left out takes the server's or the model's default."""
    fields: dict = dict(n=group, temperature=sampler.temperature, top_p=sampler.top_p, min_p=0.0, ignore_eos=False)
    fields |= dict(top_k=sampler.top_k if sampler.top_k > 0 else -1, stop_token_ids=sampler.stops)
    fields |= dict(frequency_penalty=0.0, presence_penalty=0.0, repetition_penalty=1.0)
    if cfg.rollout == "sglang":
        body = dict(input_ids=prompts, return_logprob=True, sampling_params=fields | {"max_new_tokens": limit})
    else:
        body = dict(prompt=prompts, logprobs=0, return_token_ids=True, max_tokens=limit, **fields)
    with post(cfg, "/generate" if cfg.rollout == "sglang" else "/v1/completions", body) as answer:
        found = map(read_sglang, answer) if cfg.rollout == "sglang" else map(read_vllm, answer["choices"])
        replies = [checked_reply(*parts, sampler, limit) for parts in found]
        require(len(replies) == len(prompts) * group, f"{len(replies)} replies came for {len(prompts) * group} asked")
    return replies


def read_sglang(item: dict) -> tuple[list, list, str]:
    ids, finish = item.get("output_ids") or [], item["meta_info"]["finish_reason"]["type"]
    entries = item["meta_info"].get("output_token_logprobs") or []
    return ids, [logp if id == sampled else None for (logp, id, _), sampled in zip(entries, ids)], finish


def read_vllm(choice: dict) -> tuple[list, list, str]:
    return choice["token_ids"] or [], (choice["logprobs"] or {}).get("token_logprobs", []), choice["finish_reason"]


def checked_reply(ids: list, logprobs: list, finish: str, sampler: Sampler, limit: int) -> Reply:
    """A reply that is aborted, empty or has an unknown id is left out. Any other fault is an error."""
    require(all(type(id) is int for id in ids), "a sample's ids are not integers")
    events = {
        f"ended with {finish!r}": finish not in ("stop", "length"),
        "came empty": not ids,
        f"had an id beyond the tokenizer's {sampler.vocab:,}": any(not 0 <= id < sampler.vocab for id in ids),
    }
    if event := next((event for event, happened in events.items() if happened), None):
        return Reply([], [], False, left_out=event)
    known = all(type(logp) in (int, float) and math.isfinite(logp) for logp in logprobs)
    require(known and len(logprobs) == len(ids), "a sample lacks log-probs")
    reply = trim(ids, logprobs, sampler.stops)
    whole = len(reply.ids) == len(ids) <= limit and (reply.finished or len(ids) == limit)
    require(whole, "a sample does not end at its first stop token or at --max-new-tokens")
    return reply


def server_engine(source: ModelSpec, world: World, run: Run, params: Params) -> Generate:
    """All ranks wait until the server has the policy. Then each may ask it for replies, as often as it needs."""
    weights = run.base | split_critic(params)[0]
    with timed(world, "sample"):
        with_fetch(partial(push_weights, run, source, weights), weights)

    def ask(prompts: Prompts, uniform: Tensor) -> list[list[Reply]]:
        _, group, limit = uniform.shape  # the server draws its own random numbers
        replies = []
        for room, alike in groupby(prompts, lambda ids: room_after(ids, run.sampler, limit)):
            while some := [ids.tolist() for ids in islice(alike, MOST_PROMPTS)]:
                replies += request_replies(run.cfg, run.sampler, some, group, room)
        return [replies[i : i + group] for i in range(0, len(replies), group)]

    return ask


# ── Checking the server's weights ──


@torch.no_grad()
def verify_server(run: Run, params: Params, updates: Updates) -> dict:
    """Compare the server's log-probs with the trainer's, and stop if its weights differ. Returns the metrics."""

    def gaps_of(batch: Batch) -> dict:
        sampled, old = batch.extra["sampled"], batch.extra.get("old")
        old = infer(run, policy_logprobs, policy(run, params), batch)[0] if old is None else old
        logps = {"server_gap": old, "server_gap_to_reference": batch.extra.get("reference")}
        gaps = {name: mismatch(run.cfg, logp, sampled).sum() for name, logp in logps.items() if logp is not None}
        return gaps | {"tokens": per_token(batch).sum()}

    # Not those that are `replayed`, which came from earlier weights.
    fresh = [b for b in distinct(updates) if "sampled" in b.extra and b.extra.get("old") is not b.extra["sampled"]]
    sums = all_sum(in_step(gaps_of, fresh))
    tokens = sums.pop("tokens", 0)
    means = {name: value / tokens for name, value in sums.items()}
    check_server(run.cfg, means, tokens)
    return means


def mismatch(cfg: Config, logp: Tensor, sampled: Tensor) -> Tensor:
    """|sampled - logp|, less what top-k and top-p can explain: vLLM reports log-probs after those filters. [N]"""
    slack = 0.0 if cfg.rollout != "vllm" else math.inf if cfg.top_k > 0 else -math.log(cfg.top_p)
    return (logp - sampled).relu() + (sampled - logp - slack).relu()


def chance_ratio(tokens: float) -> float:
    """How many times larger one mean of rounding errors may be than another, by chance, over this many tokens."""
    return max(math.exp(7 / math.sqrt(max(tokens, 1))), 1.5)


def check_server(cfg: Config, means: dict[str, float], tokens: float) -> None:
    """Stop before training on replies from other weights. `means` are of `mismatch`, for the policy and the reference.

    Early in a run the two are close and no fixed limit tells them apart, but a stale server fits the reference better.
    `tokens` is how many the means are over. A group's replies may all be the same, so they count as one.
    """
    gap, to_reference = means.get("server_gap", 0.0), means.get("server_gap_to_reference", math.inf)
    causes = "Check that it reads the folder OUT/pushed, loads its tensor names, and is not shared with another run"
    stale = f"its log-probs are {to_reference:.2g} from the starting model's but {gap:.2g} from the current policy's"
    limit = max(chance_ratio(tokens / cfg.group_size) * to_reference, 1e-4)
    require(not gap > limit, f"the server has stale weights: {stale} (server_gap). {causes}.")
    far = f"server_gap is {gap:.2g}, over --max-gap {cfg.max_gap:g}: the server has other weights than the trainer"
    require(not gap > cfg.max_gap, f"{far}. {causes}; vLLM also needs --logprobs-mode processed_logprobs.")
