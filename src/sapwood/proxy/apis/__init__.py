"""The APIs that agents speak. Each reads its request as a `ChatRequest`, and writes a reply its own way."""
