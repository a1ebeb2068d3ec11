"""KTO: preferences from single answers, each good or bad. Ethayarajh et al. 2024, arXiv:2402.01306.

torchrun docs/examples/kto.py --data rows.jsonl

A row is {"prompt": ..., "completion": ..., "label": true}. One with no label is a pair, and gives one answer of each
kind. The KL is estimated within the batch, so --batch-size must be 2 or more.
"""

from nanorl.distributed import all_sum
from nanorl.packing import Sample, as_sample, pack, per_sample, sample_means, sample_sums, with_extra
from nanorl.run import infer, policy
from nanorl.runtime import encode_answer, encode_pair, whole_batch
from nanorl.train import ALGORITHMS, Algorithm, cli, data_logprobs, prepare_dpo


def encode_labelled(row, tokenizer, max_len):
    encode, labels = (encode_answer, [row["label"]]) if "label" in row else (encode_pair, [True, False])
    (samples,) = encode(row, tokenizer, max_len)
    return [[Sample(sample.ids, sample.labels, {"label": label})] for sample, label in zip(samples, labels)]


def prepare_kto(run, params, examples, step):
    """DPO's reference log-probs, and KL(policy ‖ reference) estimated from each prompt with its neighbour's answer."""
    answers = [example.samples[0].answer for example in whole_batch(examples)]
    mismatched = pack([[as_sample(e.samples[0].prompt, answers[e.index - 1])] for e in examples], run.compute.layout)
    models = {"policy": policy(run, params), "reference": run.reference}
    (scored,) = with_extra([mismatched], lambda b: {k: infer(run, data_logprobs, m, b) for k, m in models.items()})
    sums = all_sum([{k: batch.extra[k].sum() for k in models} for batch in scored])
    kl = {"kl": max((sums["policy"] - sums["reference"]) / len(answers), 0.0)}
    updates, _ = prepare_dpo(run, params, examples, step)
    return with_extra(updates, lambda batch: kl), kl


def kto_loss(run, out, batch):
    """1 - σ(±β·(log p - log p_reference - KL)), with + for a good answer. [S]"""
    log_ratio = sample_sums(data_logprobs(run, out, batch) - batch.extra["reference"], batch)
    sign = 2 * sample_means(batch.extra["label"] > 0, batch) - 1
    return {"loss": 1 - (sign * run.cfg.beta * (log_ratio - batch.extra["kl"])).sigmoid()}


defaults = dict(base_lr=1e-6, beta=0.1, steps=30)
ALGORITHMS["kto"] = Algorithm(encode_labelled, prepare_kto, kto_loss, per_sample, reference=True, defaults=defaults)

if __name__ == "__main__":
    cli("--algo", "kto")
