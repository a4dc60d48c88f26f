"""Whether `--heal` fixes the runs that can be fixed, and leaves sound ones alone."""
