"""Where `isoflop launch` sends a run or a study: this machine, Slurm, or Cloud TPU VMs."""
