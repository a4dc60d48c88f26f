"""Whether `--heal` mends the runs that can be mended, and leaves sound ones alone."""
