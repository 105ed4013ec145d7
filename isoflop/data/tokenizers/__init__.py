"""The two tokenisers behind Vocabulary, and the training of a new vocabulary."""
