"""Oracles, generators and examples that the tests share."""
