# A small real model that runs anywhere: yokerun -np 2 yoke generate -c configs/smollm2.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_tokens: 40
temperature: 0
prompts:
  - The capital of France is
  - Water boils at
  - A GPU is faster than a CPU when
