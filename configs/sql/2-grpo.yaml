# Learns the other wordings from the grader's verdict alone.
algo: grpo
model: runs/sql/sft
data: dataset/sql/problems.jsonl
eval-data: dataset/sql/held-out.jsonl
reward: configs/sql/check.py:sql
out: runs/sql/grpo
lora-rank: 16
steps: 30
batch-size: 8
group-size: 6
temperature: 1.0
max-new-tokens: 32
