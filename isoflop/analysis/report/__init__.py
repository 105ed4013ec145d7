"""The report's files: tables, a summary and a page."""
