"""DeepSpeed: ZeRO, pipelines, AutoTP, experts, runs with none of them, and Universal Checkpoints.

An import reads each model-parallel rank as if it were a run of its own, and then joins them.
"""
