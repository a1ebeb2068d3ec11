"""Muon for every algorithm: the layers' matrices move along their orthogonalised momentum. AdamW has the rest.

torchrun docs/examples/muon.py --algo sft

Jordan et al. 2024. Updates are scaled to AdamW's size, so one --lr serves both: Liu et al. 2025, arXiv:2502.16982.
"""

from dataclasses import replace

from nanorl.optim import ADAMW, Optimizer
from nanorl.train import ALGORITHMS, cli


def orthogonalise(x):
    """Newton-Schulz steps, which keep a matrix's singular vectors and take its singular values to about 1."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def init(params):
    momenta = {name: p.new_zeros(p.shape) for name, p in params.items() if ".layers." in name and p.ndim == 2}
    return ADAMW.init({name: p for name, p in params.items() if name not in momenta}) | {"momentum": momenta}


def update_(params, grads, state, rates, count, cfg):
    for name, momentum in state["momentum"].items():
        momentum.lerp_(grads[name], 0.05)
        direction = orthogonalise(grads[name].lerp(momentum, 0.95))  # Nesterov's look ahead
        size = 0.2 * max(direction.shape) ** 0.5
        params[name] -= rates[name] * (size * direction + cfg.weight_decay * params[name])
    return ADAMW.update(params, grads, state, rates, count, cfg)


ALGORITHMS |= {name: replace(algo, optimizer=Optimizer(init, update_)) for name, algo in ALGORITHMS.items()}

if __name__ == "__main__":
    cli()
