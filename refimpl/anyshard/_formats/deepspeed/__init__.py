"""DeepSpeed ZeRO stages 1 to 3, and its Universal Checkpoints."""
