"""Checkpoints, stored by Orbax.

`saving` writes them, `retention` deletes old ones, `checkpoints` finds and reads one, and
`recovery` picks the one that a run continues from.
"""
