"""Launchers, which send a run or a study to this machine, to Slurm or to a Cloud TPU."""
