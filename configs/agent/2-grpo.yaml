# Word problems, with a reward for the right number alone.
algo: grpo
model: runs/agent/sft
data: dataset/agent/problems.jsonl
eval-data: dataset/agent/held-out.jsonl
env: docs/examples/calculator.py:Calculator
reward: number
out: runs/agent/grpo
steps: 20
batch-size: 8
group-size: 4
max-turns: 2
max-new-tokens: 48
temperature: 1.0
beta: 0.0
lr: 2e-5
decode-rows: 100
