"""Opening a run's environments and models, in this process or on a cluster."""
