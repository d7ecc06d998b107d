"""Publish each step as a patch, and follow the steps."""
