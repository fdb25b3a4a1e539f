"""An agent that belongs to one step of a Slurm job."""
