"""Stores, through which builds, images and locks go from one machine to another."""
