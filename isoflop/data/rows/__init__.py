"""Token stores as rows of fixed length, for pretraining and for tasks."""
