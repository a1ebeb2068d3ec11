"""SDPO: the model teaches itself from feedback. Hübotter et al. 2026, arXiv:2601.20802.

torchrun docs/examples/self_distillation.py --teacher-rate 0.05

The teacher is a moving average of the policy, or with --teacher-rate 1 the policy itself. It reads the prompt with a
hint, and the policy learns its distribution at each token of the same reply. A reply with no hint does not train.
"""

from dataclasses import replace

from nanorl.experience import as_groups, minibatches, records_of, sample_episodes, with_logprobs, with_teacher
from nanorl.run import policy
from nanorl.runtime import prompt_ids, prompt_of
from nanorl.train import ALGORITHMS, cli, distill_loss


def hinted(run, row, samples, records):
    """The hint is another reply of the group that was correct, or else the reward's feedback on this one."""
    *earlier, question = prompt_of(row)
    for sample, record in zip(samples, records):
        solved = [f"A correct answer is: {r['reply']}" for r in records if r.get("correct") and r is not record]
        if solved or "feedback" in record:
            hint = solved[0] if solved else f"An earlier answer got this feedback: {record['feedback']}"
            messages = [*earlier, question | {"content": f"{question['content']}\n\n{hint}\n\nNow answer correctly."}]
            yield replace(sample, other_prompt=prompt_ids(run.tokenizer, row, messages))


def prepare_sdpo(run, params, examples, step, average):
    for name, tensor in average.items():
        tensor.lerp_(params[name].float(), run.cfg.teacher_rate)
    episodes = sample_episodes(run, params, examples, step)
    _, metrics = run.score(run, examples, episodes)
    metrics.pop("flat_groups")  # those can teach too
    parts = zip(examples, as_groups(examples, episodes), records_of(examples, metrics))
    groups = [list(hinted(run, example.row, samples, records)) for example, samples, records in parts]
    updates = with_logprobs(run, params, minibatches(run, examples, groups))
    return with_teacher(run, policy(run, average), updates) * run.cfg.passes, metrics, average


grpo = replace(ALGORITHMS["grpo"], reference=False, init=lambda run, params: {n: t.float() for n, t in params.items()})
defaults = grpo.defaults | dict(beta=0.0, alpha=0.0, kd_temperature=1.0, kd_reverse=1.0)
own = dict(prepare=prepare_sdpo, loss=distill_loss, defaults=defaults, flags=dict(teacher_rate=0.05))
ALGORITHMS["self-distillation"] = replace(grpo, **own)

if __name__ == "__main__":
    cli("--algo", "self-distillation")
