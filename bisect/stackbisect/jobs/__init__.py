"""What the commands do, stage by stage."""
