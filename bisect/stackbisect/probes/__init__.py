"""What is run against a build, and how its output is judged."""
