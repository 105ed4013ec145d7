"""Turns a web crawl into a corpus, by C4's rules."""
