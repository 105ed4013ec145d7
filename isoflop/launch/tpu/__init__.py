"""Runs on a Cloud TPU, through gcloud."""
