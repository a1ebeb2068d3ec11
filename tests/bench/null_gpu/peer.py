"""TRL's SFT or DPO on the null GPU, with the model and the rows that steps.py makes up for nanorl:

tests/bench/null_gpu/run h100 --algo dpo --peer '{use_liger_kernel: true}'

The mapping goes to TRL's config. First install trl==1.20.0 and liger-kernel into ~/.cache/null-gpu/cu.
"""

from contextlib import ExitStack
from pathlib import Path

import datasets
import torch
import transformers
import trl

from nanorl.runtime.setup import plan
from nanorl.step import draw
from nanorl.text.tokenizer import decode, write_tokenizer


def train(cfg, algo, options, counted):
    """Like nanorl, it keeps fp32 weights, computes in bf16 and recomputes nothing, unless `options` say otherwise."""
    run, folder = plan(cfg, algo, None)
    source, groups = folder.source, [example.samples for step in range(run.steps) for example in draw(run, step)]
    write_tokenizer(Path(cfg.cache_dir), source.tokenizer)

    def model():
        with torch.device("cuda"):
            return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**source.config))

    class Counting(transformers.TrainerCallback, ExitStack):
        def on_step_begin(self, args, state, control, **_):
            self.enter_context(counted(state.global_step + 1))

        def on_step_end(self, args, state, control, **_):
            self.close()

    torch.backends.cuda.enable_cudnn_sdp(False)  # as in nanorl
    options = dict(gradient_checkpointing=False, max_length=None, train_sampling_strategy="sequential") | options
    options |= dict(output_dir=cfg.out, per_device_train_batch_size=cfg.batch_size, max_steps=run.steps, bf16=True)
    options |= dict(save_strategy="no", report_to=[], disable_tqdm=True, logging_nan_inf_filter=False)
    common = dict(processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(cfg.cache_dir))
    common |= dict(model=model(), callbacks=[Counting()])
    if cfg.algo == "sft":
        rows = [dict(input_ids=sample.ids.tolist(), labels=sample.labels.tolist()) for (sample,) in groups]
        trl.SFTTrainer(args=trl.SFTConfig(**options), train_dataset=datasets.Dataset.from_list(rows), **common).train()
    else:
        parts = [dict(prompt=a.prompt, chosen=a.answer[:-1], rejected=b.answer[:-1]) for a, b in groups]
        data = datasets.Dataset.from_list([{k: decode(source.tokenizer, ids) for k, ids in p.items()} for p in parts])
        trl.DPOTrainer(args=trl.DPOConfig(**options), train_dataset=data, ref_model=model(), **common).train()
