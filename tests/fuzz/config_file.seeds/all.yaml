model: a/b
seed: -1
top_p: 0.5
device: cpu
share_gpu: yes
gpu_memory: 46GiB
decode: [1x2]
prompts:
  - "a"
  - |
    b
