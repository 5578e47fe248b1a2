"""The Apptainer runtime: the images of the Docker runtime, run with no daemon and no root."""
