"""Corrections as one tag for each word (GECToR; Omelianchuk et al. 2020)."""
