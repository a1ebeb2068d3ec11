# GRPO with LoRA on GSM8K. The files are grade_school_math/data/*.jsonl in github.com/openai/grade-school-math.
algo: grpo
model: Qwen/Qwen2.5-0.5B-Instruct
data: dataset/gsm8k/train.jsonl # {"question": ..., "answer": "... #### 72"}
eval-data: dataset/gsm8k/test.jsonl
reward: number
lora-rank: 16
beta: 0.04
batch-size: 8
group-size: 8
eval-every: 100
# These three keep the memory low.
micro-tokens: 2048
decode-rows: 64
recompute: true
