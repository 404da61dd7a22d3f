"""Measuring the doses that are sent to the node on their jobs' contours."""
