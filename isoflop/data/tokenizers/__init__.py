"""The two tokenisers behind Vocabulary, reading their files, and training a new one."""
