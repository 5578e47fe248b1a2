"""Scripts for the cell's Python (3.7+): the standard library, torch and horovod only."""
