# A 70B AWQ model on two hosts with one 46 GB card each, launched from a third host, which needs no GPU:
#
#   yoke plan -c configs/llama-70b-awq-two-hosts.yaml --ranks 2 --gpu-memory 46GB
#   yokerun --hostfile configs/two-hosts.hostfile yoke serve -c configs/llama-70b-awq-two-hosts.yaml
#
# Yoke and this file must be at the same paths on all three. The server listens on the first host of the hostfile.
model: hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4

# Two stages send one message a step between the hosts, where two tensor ranks would need 160 all-reduces.
pipeline_parallel_size: 2

# max_model_len is left unset, so it shrinks to what the cards hold.
