"""Trials, recordings and case files."""
