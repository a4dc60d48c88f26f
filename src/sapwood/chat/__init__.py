"""Messages to tokens and back: templates, transcripts and tool-call formats."""
