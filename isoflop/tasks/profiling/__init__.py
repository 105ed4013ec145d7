"""What a corpus is like: its size, its variety, its reading ease, and what it gives away."""
