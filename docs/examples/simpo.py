"""SimPO: DPO with no reference model, mean log-probs, and a margin γ. Meng et al. 2024, arXiv:2405.14734.

torchrun docs/examples/simpo.py --gamma 0.5
"""

from nanorl.forward import target_logprobs
from nanorl.losses import bradley_terry_loss
from nanorl.packing import pair_sums, per_pair, per_token
from nanorl.runtime import encode_pair
from nanorl.train import ALGORITHMS, Algorithm, cli, prepare_rows


def simpo_loss(run, out, batch):
    """-log σ(β·(mean log p(chosen) - mean log p(rejected)) - γ). [P]"""
    chosen, rejected = pair_sums(target_logprobs(out, batch), batch) / pair_sums(per_token(batch), batch)
    margin = run.cfg.beta * (chosen - rejected)
    return {"loss": bradley_terry_loss(margin - run.cfg.gamma), "margin": margin}


defaults, flags = dict(base_lr=1e-6, beta=2.0, steps=30), dict(gamma=1.0)
ALGORITHMS["simpo"] = Algorithm(encode_pair, prepare_rows, simpo_loss, per_pair, defaults=defaults, flags=flags)

if __name__ == "__main__":
    cli("--algo", "simpo")
