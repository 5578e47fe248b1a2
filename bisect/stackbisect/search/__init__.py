"""The pure search: trials in, the next trials or a conclusion out. No git, clock or I/O."""
