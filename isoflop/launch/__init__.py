"""The command line, gin, and studies."""
