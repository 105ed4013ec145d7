"""Measures isoflop beside its peers. docs/performance.md has the figures."""
