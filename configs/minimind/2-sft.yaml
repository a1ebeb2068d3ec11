# For LoRA, add --lora-rank 16 --lr 1e-4.
algo: sft
model: runs/minimind/pretrain/model
data: dataset/sft.jsonl # {"conversations": [...]}, with reasoning_content, tools and tool_calls where present
batch-size: 16
lr: 1e-5
warmup: 0
out: runs/minimind/sft
