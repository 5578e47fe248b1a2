"""The Docker runtime: images made from templates, and a container for each task."""
