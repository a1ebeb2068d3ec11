"""What the tests of episodes share: an environment, and a model that says what it is told to."""

from pathlib import Path

from helpers import job, with_sampler, world_of

from nanorl.experience import sample_episodes
from nanorl.rollout import Reply
from nanorl.step import batch_numbers, take

ENV = """
class Three:
    def __init__(self, row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return [{"role": "user", "content": f"Again, {self.turns}."}], len(reply) / 8, self.turns == 3


class Uneven(Three):
    async def step(self, reply):
        messages, reward, done = super().step(reply)
        return messages, reward, done or len(reply) % 3 == 0


class Seeded(Uneven):
    def reset(self, seed):
        return [{"role": "user", "content": f"Seed {seed}"}]
"""


def episodic(algo, model, env="Three", count=11):
    Path("env.py").write_text(ENV)
    return f"{job(algo, model, count)} --env env.py:{env} --max-new-tokens 40"


def played(run, state):
    examples = take(run.data, batch_numbers(len(run.data), run.cfg.batch_size, run.cfg.seed, 0))
    return sample_episodes(run, state.params, examples, 0)


def scripted(run, *turns):
    """`run`, with a model that says these things in turn."""
    ids = [world_of(run).tokenizer.backend.encode(turn).ids for turn in turns]
    replies = iter([Reply(one, [0.0] * len(one), one[-1] in run.sampler.stops) for one in ids])

    def generate(real, prompts, uniform):
        return [[next(replies)] * uniform.shape[1]] * len(prompts)

    return with_sampler(run, generate)
