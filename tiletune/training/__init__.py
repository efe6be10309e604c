"""Training. recipes/finetune.py calls its stages in order."""
