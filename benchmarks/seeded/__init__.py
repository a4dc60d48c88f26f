"""Short seeded runs of every algorithm, to show that a change leaves their results as they were."""
