"""From flags to a finished run. These names are the public part of the plumbing, and all of it that train.py uses."""

from nanorl.envs.answers import without_reasoning
from nanorl.io.terminal import run_main
from nanorl.runtime.checkpoint import checkpoint_is_due, require_progress, save, saving_on_exit
from nanorl.runtime.evaluate import evaluation_is_due, held_out_metrics
from nanorl.runtime.export import keep_best
from nanorl.runtime.launch import Result, run_call, run_command
from nanorl.runtime.report import count_tokens, over_updates, reporter
from nanorl.runtime.run import FullRun, verify_server
from nanorl.runtime.steps import checked_result, draw, own_state, split_seconds
from nanorl.text.data import whole_batch
from nanorl.text.encoders import encode_answer, encode_chat, encode_pair, encode_prompt, encode_scored_pair, encode_text
from nanorl.text.rows import Drop, prompt_of
from nanorl.weights.sharding import own_shard, working_copy_
