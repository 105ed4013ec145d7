"""Pretraining, fine-tuning, evaluation and inference, each as one call."""
