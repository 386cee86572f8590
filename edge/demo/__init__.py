"""The demonstration: a short clip, and one picture of every stage."""
