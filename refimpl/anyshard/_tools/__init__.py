"""Work on whole checkpoints: rewrite, reshard, verify and compare them."""
