"""What makes a folder of weights a Hugging Face model, and how transformers packs its tensors."""
