"""What Megatron, DeepSpeed and FSDP1 keep of a job, read without importing them."""
