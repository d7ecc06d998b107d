"""Where the caller's arrays live. One plan of byte copies runs on any device."""
