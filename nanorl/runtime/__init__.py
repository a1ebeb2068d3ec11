"""From flags to a finished run. These names are all of the plumbing that train.py and the examples use."""

from nanorl.envs.servers import verify_server
from nanorl.io.terminal import run_main
from nanorl.runtime.endings import require_progress, saving_on_exit
from nanorl.runtime.evaluate import evaluate_, evaluation_is_due
from nanorl.runtime.folder import Folder, checkpoint_is_due, save
from nanorl.runtime.launch import Result, run_call, run_command
from nanorl.runtime.report import reporter
from nanorl.step import draw, take, whole_batch
from nanorl.text.chat import prompt_ids
from nanorl.text.encoders import encode_answer, encode_chat, encode_pair, encode_prompt, encode_scored_pair, encode_text
from nanorl.text.messages import prompt_of
from nanorl.text.remarks import Drop
from nanorl.text.replies import without_reasoning
