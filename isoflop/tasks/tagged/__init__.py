"""Words with tags: their files, what their tags mean, and their places in running text."""
