"""Benchmarks, users' tables and seqio Tasks, and their way into token stores."""
