"""Git repositories and release archives."""
