"""`nodes` finds the bad nodes and links of a fleet. `outliers.py` ranks saved results alike."""
