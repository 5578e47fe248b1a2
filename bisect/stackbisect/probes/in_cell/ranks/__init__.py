"""What each rank does in a check. It measures, and leaves the verdict to `judges`."""
