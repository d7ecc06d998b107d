"""The caller's arrays: what they hold, what they match, and copies into and out of them. No I/O."""
