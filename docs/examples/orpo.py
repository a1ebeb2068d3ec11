"""ORPO: SFT on the chosen answer, and a penalty on the odds of the rejected one. Hong et al. 2024, arXiv:2403.07691.

torchrun docs/examples/orpo.py --beta 0.1     (the paper's λ)
"""

from nanorl.forward import target_logprobs
from nanorl.losses import bradley_terry_loss
from nanorl.packing import pair_sums, per_pair, per_token
from nanorl.runtime import encode_pair
from nanorl.train import ALGORITHMS, Algorithm, cli, prepare_rows


def orpo_loss(run, out, batch):
    """-log p(chosen) - λ·log σ(log odds(chosen) - log odds(rejected)), where log p is a mean over tokens. [P]"""
    logp = pair_sums(target_logprobs(out, batch), batch) / pair_sums(per_token(batch), batch)  # [2,P]
    logp = logp.clamp(max=-1e-7)  # an answer that is certain in fp32 would have infinite odds
    chosen, rejected = logp - (-logp.expm1()).log()  # log(p / (1 - p))
    nll, log_odds_ratio = -logp[0], chosen - rejected
    loss = nll + run.cfg.beta * bradley_terry_loss(log_odds_ratio)
    return {"loss": loss, "nll": nll, "log_odds_ratio": log_odds_ratio}


defaults = dict(base_lr=2e-6, beta=0.1, steps=30)
ALGORITHMS["orpo"] = Algorithm(encode_pair, prepare_rows, orpo_loss, per_pair, defaults=defaults)

if __name__ == "__main__":
    cli("--algo", "orpo")
