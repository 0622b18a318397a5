"""Rollcast's actors behind interfaces that people already use."""
