# Shows SmolLM2 six kinds of query. First: python configs/sql/data.py
algo: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: Answer in SQL.
data: dataset/sql/solved.jsonl
eval-data: dataset/sql/held-out.jsonl
reward: configs/sql/check.py:sql
out: runs/sql/sft
lora-rank: 16
max-new-tokens: 32
