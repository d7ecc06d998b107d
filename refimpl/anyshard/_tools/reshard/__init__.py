"""Offline resharding."""
