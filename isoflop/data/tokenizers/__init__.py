"""What a vocabulary is made of, and how one is trained."""
