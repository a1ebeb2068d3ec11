"""The core of nanorl is the files beside this one, and train.py composes them. docs/tour.md walks through both.

The folders are plumbing: they read files, handle text and keep a run safe. The core imports none of them.
"""

from nanorl.advantages import gae, grpo_advantages
from nanorl.losses import dpo_loss, kd_loss, shifted_ce
from nanorl.optim import cosine_lr
from nanorl.sampling import sample_logits

__all__ = ["cosine_lr", "dpo_loss", "gae", "grpo_advantages", "kd_loss", "sample_logits", "shifted_ce"]
__version__ = "0.4.0"
