"""Running counts over a log's episodes. Each tally's memory is bounded, however long the log."""
