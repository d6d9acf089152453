"""Nests whose pairs meet in many features or columns, which is work for a matrix product."""
