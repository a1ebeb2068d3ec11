# Shows SmolLM2 the form of a call, on four stories. data.py writes the files.
algo: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat-template: configs/agent/chat.jinja
data: dataset/agent/calls.jsonl
env: docs/examples/calculator.py:Calculator # offers its tool in each row
out: runs/agent/sft
steps: 10
batch-size: 4
base-lr: 1e-5
