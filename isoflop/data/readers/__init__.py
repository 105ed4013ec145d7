"""Reads text, documents and tables from files as people save them."""
