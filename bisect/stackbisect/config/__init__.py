"""Matrix and project files, and the compatibility rules."""
