"""A loopback server that samples from a real model with transformers, in SGLang's or vLLM's dialect, with faults."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

SAMPLING = {"n", "temperature", "top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos"}
SAMPLING |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}


@dataclass
class Server:
    dialect: str
    model: torch.nn.Module
    fault: str = ""
    key: str = ""
    paused: bool = False
    flags: str = ""
    calls: list = field(default_factory=list)
    loaded: list = field(default_factory=list)
    queries: set = field(default_factory=set)


@torch.no_grad()
def sample(server, prompt, fields, limit):
    """(ids, log-probs, finish) for each of n replies."""
    ids, logps, filters = torch.tensor([prompt] * fields["n"]), [], transformers.LogitsProcessorList()
    filters += [transformers.TopKLogitsWarper(fields["top_k"])] if fields["top_k"] > 0 else []
    filters.append(transformers.TopPLogitsWarper(fields["top_p"]))
    for _ in range(limit):
        logits = server.model(ids).logits[:, -1].float() / fields["temperature"]
        kept = filters(ids, logits)
        ids = torch.cat([ids, kept.softmax(-1).multinomial(1)], 1)
        logps.append((kept if server.dialect == "vllm" else logits).log_softmax(-1).gather(1, ids[:, -1:]))
    for row, values in zip(ids[:, len(prompt) :].tolist(), torch.cat(logps, 1).tolist()):
        end = next((i + 1 for i, id in enumerate(row) if id in fields["stop_token_ids"]), None)
        yield row[:end], values[:end], "stop" if end else "length"


def generate(server, body):
    if server.dialect == "sglang":
        prompts, fields, limit = body["input_ids"], body["sampling_params"], body["sampling_params"]["max_new_tokens"]
        assert body["return_logprob"] and fields.keys() == SAMPLING | {"max_new_tokens"} and fields["top_k"] != 0
    else:
        prompts, fields, limit = body["prompt"], body, body["max_tokens"]
        assert body["return_token_ids"] and body["logprobs"] == 0 and body.keys() >= SAMPLING
    (ids, logps, finish), *rest = [reply for prompt in prompts for reply in sample(server, prompt, fields, limit)]
    first = {
        "short": [],
        "abort": [(ids, logps, "abort")],
        "abort at once": [([], [], "abort")],
        "empty": [([], [], "length")],
        "no log-probs": [(ids, logps[:-1], finish)],
        "null log-prob": [(ids, [None, *logps[1:]], finish)],
        "unknown id": [([151708, *ids[1:]], logps, finish)],
        "cut": [([9], [-1.0], "length")],
    }
    replies = first.get(server.fault, [(ids, logps, finish)]) + rest
    if server.fault == "abort all":
        replies = [([], [], "abort")] * len(replies)
    if server.dialect == "vllm":
        return {"choices": [dict(token_ids=i, logprobs={"token_logprobs": p}, finish_reason=f) for i, p, f in replies]}
    return [
        dict(
            output_ids=i,
            meta_info=dict(output_token_logprobs=[[*x, None] for x in zip(p, i)], finish_reason={"type": f}),
        )
        for i, p, f in replies
    ]


def answer(server, path, body, key):
    """The status and the body. None drops the connection."""
    server.calls.append(path)
    routes = ["/generate", "/update_weights_from_disk"]
    routes = routes if server.dialect == "sglang" else ["/v1/completions", "/collective_rpc", "/reset_prefix_cache"]
    if path == "/health":
        return 503 if server.fault == "down" or server.fault == "starting" and len(server.calls) < 3 else 200, {}
    if server.key and key != f"Bearer {server.key}":
        return 401, {"error": f"{key} is wrong"}
    if server.dialect == "vllm" and path in ("/pause", "/resume"):
        server.paused = path == "/pause"
        return 200, {"status": f"{path[1:]}d"}
    if server.dialect == "vllm" and server.paused == (path == routes[0]):
        return 500, {"error": "it would wait for /resume" if server.paused else "out of memory: it is not paused"}
    if len(body.get("prompt", [])) > 1024:
        return 400, {"error": "too many prompts"}
    if routes.index(path) == 0:
        time.sleep(2 * (server.fault == "slow"))
        if server.fault == "drop" or server.fault == "drop once" and server.calls.count(path) == 1:
            return None
        faults = {"refuse": (400, {"error": "too long"}), "malformed": (200, {"text": "hello"})}
        return faults.get(server.fault) or (200, generate(server, body))
    if routes.index(path) == 1:
        folder = Path(body.get("model_path") or body["kwargs"]["weights_path"])
        assert all(previous.exists() for previous in server.loaded[-1:])  # SGLang rolls back to it
        if server.fault != "stale" and not (server.fault == "freezes" and len(server.loaded) >= 2):
            found = server.model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
            assert not found.unexpected_keys and set(found.missing_keys) <= {"lm_head.weight"}
        server.loaded.append(folder)
    return 200, {"success": server.fault != "reload fails"} if path == routes[-1] else {"results": [None]}


@contextmanager
def serve(dialect, folder, dtype=torch.float32, **options):
    server, lock = (
        Server(dialect, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), **options),
        threading.Lock(),
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            path, _, query = self.path.partition("?")
            with lock:
                server.queries.add(query)
                result = answer(server, path, body, self.headers.get("Authorization"))
            with suppress(ConnectionError):
                if result:
                    self.send_response(result[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(result[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        server.flags = f"--rollout {dialect} --rollout-url http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            http.shutdown()
