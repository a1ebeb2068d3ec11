# Three of reasoning-gym's tasks, with new problems at every step. First: python configs/gym/data.py
algo: grpo
data: dataset/gym/train.jsonl
eval-data: [dataset/gym/chain_sum.jsonl, dataset/gym/basic_arithmetic.jsonl, dataset/gym/gcd.jsonl]
env: docs/examples/gym_tasks.py:Task
steps: 100
eval-every: 20
batch-size: 6
group-size: 8
max-new-tokens: 32
temperature: 1.0
beta: 0.0
base-lr: 1e-6
lr-floor: 1.0
decode-rows: 100
