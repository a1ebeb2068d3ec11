"""Every setting, as plain dataclasses. Each field is a flag of train.py, and its docstring is that flag's help."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to train, and where it goes."""

    algo: str = "sft"
    """pretrain, sft, dpo, reward, grpo, ppo, distill or distill-on-policy. `--algo X --help` shows X's defaults."""
    config: str | None = None
    """A YAML file whose keys are the names of these flags."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub NAME or NAME@REVISION; the folder of a model, run, checkpoint or adapter; or `tiny`, a fresh model."""
    model_impl: Literal["auto", "nanorl", "transformers"] = "auto"
    """Whose code runs the models. auto is nanorl's for the families that it builds, and else transformers'."""
    base: str | None = None
    """If --model is an adapter, its base, in place of the one that it names."""
    shape: dict | None = None
    """Train a fresh model with these config.json values, such as '{hidden_size: 256, num_experts: 4}'."""
    tokenizer: str | None = None
    """A fresh model's tokenizer: a Hub id or a folder. By default, bytes."""
    out: str | None = None
    """The run's folder; one that holds a checkpoint is resumed. By default, a new one under runs/."""
    save_every: int = 200
    """Steps between checkpoints, or 15 minutes if that is sooner. 0 saves only when the run ends or stops."""
    eval_every: int = 0
    """Steps between evaluations. There is always one before the first step and one after the last."""
    eval_samples: int = 0
    """Also sample this many answers to each held-out prompt, and log pass@k."""
    keep_best: str | None = None
    """Keep OUT/best, the model with the best value of a metric, such as max:eval/accuracy or min:eval/loss."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    dry_run: bool = False
    """Show what would be trained and the memory that it needs, and stop."""


@dataclass(frozen=True, kw_only=True)
class Data:
    """Without --data, the built-in task is used."""

    data: tuple[str, ...] = ()
    """JSONL, Parquet, CSV, TSV or text files, folders of them, or data sets of the Hub as OWNER/NAME:CONFIG:SPLIT."""
    data_weights: tuple[float, ...] = ()
    """One for each --data: its share of the examples. By default, the shares follow the sources' sizes."""
    eval_data: tuple[str, ...] = ()
    """Held-out files or data sets."""
    eval_share: float = 0.0
    """Without --eval-data, hold out this share at the end of each file."""
    columns: dict | None = None
    """Maps nanorl's keys to a row's own, such as '{question: problem, answer: reward_model.ground_truth}'."""
    chat_template: str | None = None
    """A Jinja file in place of the model's template. The export carries it."""
    template_args: dict | None = None
    """Arguments for the chat template, such as '{enable_thinking: false}'. A row's chat_template_kwargs win."""
    date: str | None = None
    """The day that a chat template gets as today, such as 2026-01-31. By default, the day on which the run began."""
    system: str | None = None
    """The system message of rows that have none."""
    special_tokens: bool = False
    """Encode text such as <|im_end|> in the data as the special token. By default it stays text."""
    max_len: int = 1024
    """Truncate samples to this many tokens, and drop longer prompts. By default, the model's context, up to 32768, and
    a longer row is dropped whole. Pretraining's default is 1024."""
    tokenize_fn: str | None = None
    """FILE.py:fn, where fn(row, tokenizer) returns input_ids and labels."""
    cache_dir: str = "~/.cache/nanorl"
    """Where encoded data is kept."""
    cache_tag: str | None = None
    """With the same tag and path, reuse the encoded data whatever has changed."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """The optimiser, AdamW, and its cosine schedule."""

    steps: int | None = None
    """Overrides --epochs. The data is repeated if need be."""
    epochs: float | None = None
    """By default, one."""
    batch_size: int = 8
    """Samples, pairs or prompts a step, over all ranks."""
    base_lr: float = 1.3e-5
    """The peak learning rate for a model whose weight matrices have an RMS of 0.02."""
    lr: float = 2e-5
    """The peak learning rate. By default, --base-lr scaled to the model's RMS, and more with LoRA. A fresh
    model gets 1e-3."""
    lr_floor: float = 0.1
    """The share of --lr at which the cosine ends. 1 keeps the learning rate constant."""
    warmup: int = 0
    """Steps over which the learning rate rises linearly. By default, 3% of them."""
    weight_decay: float = 0.0
    """Norms and biases do not decay."""
    grad_clip: float = 1.0
    """The largest gradient norm."""
    seed: int = 0
    lora_rank: int = 0
    """Above 0, train a LoRA adapter of this rank in place of the weights."""
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    """The projections that get an adapter. Where transformers runs the model, the default is all its linear layers."""


@dataclass(frozen=True, kw_only=True)
class Losses:
    """The weights and bounds in the formulas."""

    beta: float = 0.0
    """DPO's β, or the weight of RL's KL to the starting policy."""
    loss: Literal["grpo", "cispo"] = "grpo"
    """RL's policy loss."""
    clip_low: float = 0.8
    """`--loss grpo` clips the probability ratio: its lower bound."""
    clip_high: float = 1.2
    """Its upper bound."""
    cispo_cap: float = 5.0
    """`--loss cispo` caps the ratio at this."""
    sampler_cap: float = 2.0
    """RL weights a token by its probability in the trainer over that in the sampler, up to this. 0 is off."""
    teacher: str | None = None
    """Distillation's teacher: a Hub id or a folder."""
    alpha: float = 0.5
    """Distillation's loss is α·cross-entropy + (1 - α)·KL."""
    kd_temperature: float = 1.5
    """The temperature of that KL."""
    kd_reverse: float = 0.0
    """The share of that KL which is KL(student ‖ teacher). The rest is KL(teacher ‖ student)."""
    balance: float = 5e-4
    """The weight of a mixture of experts' balance term. By default, its router_aux_loss_coef, or else 5e-4."""


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """Sampling replies and learning from them."""

    reward: tuple[str, ...] = ()
    """Any of: task, number, math, style, a reward model's folder, FILE.py:fn. They add up."""
    reward_weights: tuple[float, ...] = ()
    """One for each --reward: its weight in that sum. 0 logs a reward without training on it."""
    reward_clip: float = 0.0
    """A reward model's scores are clamped to ± this. 0 is off."""
    reward_workers: int | None = None
    """How many calls of a reward or an environment run at once. By default 1, or 32 for `async def`."""
    env: str | None = None
    """FILE.py:make, where make(row) has step(reply) -> (next messages, reward, done), and may have reset(seed)."""
    max_turns: int = 8
    """The most turns that the model takes in an episode."""
    group_size: int = 6
    """Replies to each prompt."""
    max_new_tokens: int = 256
    """The longest reply, or turn of an episode. By default 1024, or 4096 where the chat template thinks."""
    temperature: float = 0.8
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    """1 is off."""
    passes: int = 1
    """Times that each rollout is trained on."""
    minibatches: int = 1
    """Updates in each pass."""
    max_drift: float | None = None
    """End a step's updates once the policy is this far, in KL, from the one that sampled."""
    critic_lr: float | None = None
    """The peak learning rate of PPO's critic. By default, --lr."""
    rollout: Literal["torch", "sglang", "vllm"] = "torch"
    """What generates the replies: the built-in sampler, or a server."""
    rollout_url: str | None = None
    """The server's address."""
    rollout_timeout: float = 600.0
    """Seconds to wait for the server to start, and for each of its answers."""
    max_gap: float = 0.1
    """Stop when the server's log-probs are this far from the trainer's, on average."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Speed and memory. Apart from rounding, these leave the result as it is."""

    dtype: Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "auto"
    """The compute type; weights are trained in float32. auto is bfloat16 on CUDA, float32 on the CPU."""
    micro_tokens: int | None = None
    """Tokens in one forward pass. By default, 2048 on the CPU, and on CUDA as many as fit, up to 16384."""
    decode_rows: int = 256
    """Replies that are generated at once. When one ends, the next prompt takes its place. By default, 256 or on CUDA
    as many as fit."""
    recompute: bool = False
    """Save memory by running each block again in the backward pass. On CUDA, the default does so if it must."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile. auto compiles on CUDA, and goes on uncompiled if that fails. on stops the run instead."""
    shard: bool = False
    """Split the weights, the gradient and the optimiser's state over the ranks. It implies --recompute."""


@dataclass(frozen=True, kw_only=True)
class Config(Hardware, Rollouts, Losses, Training, Data, Job):
    """All settings, flat. The groups above are the sections of --help. The two fields below are not flags."""

    automatic: tuple[str, ...] = ()  # the settings that were not given, and follow the model or a resumed checkpoint
    truncates: bool = True  # whether a sample over --max-len is cut. If not, its row is dropped
