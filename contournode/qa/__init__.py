"""Routine QA: contouring reference scans again, and comparing the results with a baseline."""
