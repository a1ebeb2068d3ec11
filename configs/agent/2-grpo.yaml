# Word problems, with a reward for the right number alone.
algo: grpo
model: runs/agent/sft
data: dataset/agent/problems.jsonl
eval-data: dataset/agent/held-out.jsonl
env: docs/examples/calculator.py:Calculator
reward: number
out: runs/agent/grpo
steps: 24
eval-every: 8
batch-size: 8
group-size: 4
max-turns: 2
max-new-tokens: 56
temperature: 1.2 # SFT leaves the model sure of its wrong guesses
beta: 0.0
lr-floor: 0.3
decode-rows: 100
