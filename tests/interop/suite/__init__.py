"""Starts name servers and brokers, and runs the real clients against them."""
