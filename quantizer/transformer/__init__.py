"""Carries out a plan. Builds a new graph whose weights are computed as it is written."""
