"""From a recording to a diagnosis. Nothing here imports torch."""
