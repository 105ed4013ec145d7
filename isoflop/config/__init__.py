"""Gin files and flags in, frozen settings out. Nothing else imports gin."""
